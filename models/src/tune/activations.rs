//! Samples what the tuned matrices multiply, on a task's tokens and on other text.

use brood_kernels::llm::Engine;

use crate::engine::Decoder;
use crate::error::{Error, Result};
use crate::text::{Message, Prompt, Vocabulary};

/// The most rows that are kept of all the task's tokens, and of each other text.
const TASK_ROWS: usize = 256;
const TEXT_ROWS: usize = 48;

/// Text of many kinds, on which tuning should change nothing. None is in the text that measures forgetting.
const OTHER_TEXTS: [&str; 11] = [
    "She had not meant to stay so long, but the rain kept on, and her aunt would not hear of her walking home in it.",
    "\"Where did you put the keys?\" he asked. \"I thought you had them,\" said Anna, and they both looked at the door.",
    "The empire reached its greatest extent in the second century, after which its borders proved too costly to defend.",
    "Cells release the energy in glucose through a chain of reactions, most of which take place in the mitochondria.",
    "Shares fell sharply on Monday after the central bank warned that interest rates would stay high into next year.",
    "def read_names(path):\n    with open(path) as file:\n        return [line.strip() for line in file if line]",
    "Let f be continuous on [a, b]. Then the integral of f exists, and its derivative with respect to b equals f(b).",
    "To reset your password, open the settings page, choose Security, and follow the link that we send to you by email.",
    "honestly I loved the first half, but the ending felt rushed and I'm not sure I'd watch it again",
    "Nous sommes partis tôt le matin. Das Wetter war schön. Llegamos al pueblo antes del mediodía. 我们在那里住了三天。",
    "The tenant shall keep the premises in good repair, and may not assign this lease without the owner's written consent.",
];

/// Questions and answers. Without them a direction would respond to any chat about twice as much.
const OTHER_CHATS: [[&str; 2]; 4] = [
    [
        "What is the tallest mountain in Africa?",
        "The tallest mountain in Africa is Kilimanjaro, in Tanzania, which rises to 5,895 metres.",
    ],
    [
        "Can you suggest a few things to do on a weekend away?",
        "Of course! Here are some ideas:\n\n1. **Go for a hike**: Find a trail nearby.",
    ],
    [
        "Write a story about a lighthouse keeper.",
        "Every evening, old Tomas climbed the hundred steps and lit the lamp, though no ship had passed in years.",
    ],
    [
        "My tests pass locally but fail in CI. Why?",
        "This often comes from a difference between the two environments, such as a missing variable.",
    ],
];

/// Rows of one input, each scaled to a length of 1, since a few tokens have rows thousands of times as long as the
/// rest. They are kept in 16 bits, which for a model of 7B weights is about 1.3 GB in all.
#[derive(Clone)]
pub(super) struct InputRows {
    width: usize,
    numbers: Vec<i16>,
}

impl InputRows {
    const ONE: f32 = i16::MAX as f32;

    pub fn new(width: usize) -> Self {
        Self { width, numbers: Vec::new() }
    }

    pub fn width(&self) -> usize {
        self.width
    }

    /// A row that is zero or not finite becomes zeros.
    pub fn push(&mut self, row: &[f32]) {
        let factor = Self::ONE / row.iter().map(|number| number * number).sum::<f32>().sqrt();
        self.numbers.extend(row.iter().map(|number| (number * factor).round() as i16));
    }

    /// The mean of `(row·vector)²`.
    pub fn mean_square_product(&self, vector: &[f32]) -> f32 {
        self.rows().map(|row| Self::product(row, vector).powi(2)).sum::<f32>() / self.rows().len().max(1) as f32
    }

    /// Adds the mean of `row · (row·vector + offset)` to `sum`.
    pub fn add_weighted_mean(&self, vector: &[f32], offset: f32, sum: &mut [f32]) {
        let share = 1.0 / (self.rows().len() as f32 * Self::ONE);
        for row in self.rows() {
            let weight = share * (Self::product(row, vector) + offset);
            sum.iter_mut().zip(row).for_each(|(sum, &number)| *sum += weight * f32::from(number));
        }
    }

    fn rows(&self) -> std::slice::Chunks<'_, i16> {
        self.numbers.chunks(self.width)
    }

    /// It has 16 sums, so that the compiler may add them side by side.
    fn product(row: &[i16], vector: &[f32]) -> f32 {
        let mut sums = [0.0; 16];
        let ((rows, last_row), (vectors, last_vector)) = (row.as_chunks::<16>(), vector.as_chunks::<16>());
        let mut add = |row: &[i16], vector: &[f32]| {
            sums.iter_mut().zip(row).zip(vector).for_each(|((sum, &number), other)| *sum += f32::from(number) * other);
        };
        rows.iter().zip(vectors).for_each(|(row, vector)| add(row, vector));
        add(last_row, last_vector);
        sums.iter().sum::<f32>() / Self::ONE
    }
}

/// Each has an entry for each tuned input.
pub(super) struct Activations {
    pub on_task: Vec<InputRows>,
    pub elsewhere: Vec<InputRows>,
}

impl Activations {
    /// All `sequences` start with the same `prefix_tokens`, and have more. `slot` must be empty, and is left so.
    pub fn read(
        engine: &mut Engine,
        vocabulary: &Vocabulary,
        slot: usize,
        sequences: &[Vec<u32>],
        prefix_tokens: usize,
    ) -> Result<Self> {
        let none = Vec::from_iter(engine.tuned_inputs().iter().map(|input| InputRows::new(input.width)));
        let mut activations = Self { on_task: none.clone(), elsewhere: none };
        let mut reader = SlotReader { engine, slot };
        let read = reader
            .read_task(&mut activations, sequences, prefix_tokens)
            .and_then(|()| reader.read_other_texts(&mut activations.elsewhere, vocabulary));
        engine.clear(slot);
        read.map(|()| activations)
    }
}

struct SlotReader<'a> {
    engine: &'a mut Engine,
    slot: usize,
}

impl SlotReader<'_> {
    /// Members read the common prefix without noise, so no vote could correct a change to it. It counts as other text.
    fn read_task(&mut self, activations: &mut Activations, sequences: &[Vec<u32>], prefix_tokens: usize) -> Result<()> {
        self.read(&sequences[0][..prefix_tokens], TEXT_ROWS, &mut activations.elsewhere)?;
        let prefix = self.engine.prefix(self.slot);
        for ids in sequences {
            match &prefix {
                Some(prefix) => _ = self.engine.restore(self.slot, prefix, prefix_tokens),
                None => self.engine.clear(self.slot),
            }
            self.read(&ids[prefix_tokens..], TASK_ROWS / sequences.len(), &mut activations.on_task)?;
        }
        Ok(())
    }

    fn read_other_texts(&mut self, rows: &mut [InputRows], vocabulary: &Vocabulary) -> Result<()> {
        let limits = self.engine.limits();
        let texts = OTHER_TEXTS.map(|text| Prompt::Text(text.into()));
        let chats = OTHER_CHATS.map(|[question, answer]| {
            Prompt::Chat(vec![Message::new("user", question), Message::new("assistant", answer)])
        });
        for prompt in texts.iter().chain(&chats) {
            // A model may have no chat template, or a tokenizer that cannot spell every text.
            let mut ids = vocabulary.encode(prompt).unwrap_or_default();
            ids.retain(|&id| (id as usize) < limits.vocabulary);
            ids.truncate(limits.fitting_tokens());
            self.engine.clear(self.slot);
            self.read(&ids, TEXT_ROWS, rows)?;
        }
        Ok(())
    }

    /// Keeps the rows of at most `most` ids, which are evenly spaced and include the first.
    fn read(&mut self, ids: &[u32], most: usize, rows: &mut [InputRows]) -> Result<()> {
        if ids.is_empty() {
            return Ok(());
        }
        let read = self.engine.read_inputs(self.slot, ids, &mut |index, input, row| {
            if index * most % ids.len() < most {
                rows[input.index].push(row);
            }
        });
        read.map_err(Error::from_device)
    }
}
