"""Fine-tune language models on a reward with evolution strategies, and generate text from them.

These three classes are the whole public interface. Each runs the `brood` program, which does the work.
"""

from ._config import ESConfig
from ._model import Model
from ._trainer import ESTrainer

__all__ = ["ESConfig", "ESTrainer", "Model"]
