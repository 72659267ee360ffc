//! The files in `deploy/`, run with local processes in the place of a cluster.

mod chart;
mod chart_tuning;
#[path = "../harness/clients.rs"]
mod clients;
#[path = "../harness/mod.rs"]
mod harness;
mod image;
mod release;
mod slurm;
#[path = "../tuning/task.rs"]
mod task;
#[path = "../../models/tests/tiny/mod.rs"]
mod tiny;

/// Words that a shell, YAML, Helm or Kubernetes would each like to change.
const AWKWARD: [&str; 8] =
    ["two words", "it's \"so\"", "$(HOME) $$ `id` $HOME", "*", "a: b # c", "{{ .Values }}", "back\\slash\nline é", ""];
