//! The messages of the `.proto` files, and their limits.

#[allow(missing_docs, clippy::large_enum_variant)]
mod generated {
    tonic::include_proto!("brood.v1");
}

pub use generated::*;
use prost::Message;
pub use prost::bytes::Bytes;

/// A coordinator and its workers must have the same.
pub const PROTOCOL: u32 = 4;

/// The most workers in a fleet.
pub const MAX_WORKERS: usize = 16_384;

/// The size of the pieces in which snapshots and data sets travel.
pub const CHUNK_BYTES: usize = 1 << 20;

/// The most pairs in a shard, so that its advantages fit a report.
pub const MAX_SHARD_PAIRS: u32 = 1 << 19;

/// The most pairs of a step whose rollouts are sent back, and the most bytes of each rollout.
pub const MAX_SHOWN_PAIRS: u32 = 4;
#[allow(missing_docs)]
pub const MAX_SHOWN_BYTES: usize = 48 << 10;

/// The most means in one [`RolloutStats`], and the most bytes in the key of each.
pub const MAX_MEANS: usize = 64;
#[allow(missing_docs)]
pub const MAX_MEAN_KEY_BYTES: usize = 256;

/// The largest message that a coordinator reads. A shard's advantages take up to 2 MiB, and the facts of a tuned model
/// with 70B weights 5.4 MiB.
pub const MAX_REPORT_BYTES: usize = 8 << 20;

/// The largest message that a worker reads. The largest population's fitness takes 16 MiB, and an audit of votes can
/// share a message with an update.
pub const MAX_ORDER_BYTES: usize = 33 << 20;

/// The most orders that a worker has yet to answer.
pub const MAX_QUEUED_ORDERS: usize = 256;

/// The HTTP/2 window of streams and connections: a step's message never waits for an acknowledgement.
pub const WINDOW_BYTES: u32 = 8 << 20;

/// The largest HTTP/2 frame.
pub const FRAME_BYTES: u32 = 256 << 10;

/// What a chat's `reasoning_effort` may be.
pub const REASONING_EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

/// The most choices that one request asks for, over all its prompts.
pub const MAX_CHOICES: usize = 1024;

/// The most text in one request's prompts, in bytes.
pub const MAX_PROMPT_BYTES: usize = 1 << 20;

/// The most tokens in one request's prompts. Their ids then fit a report.
pub const MAX_PROMPT_TOKENS: usize = 1 << 18;

/// The most prompt tokens that a request's choices echo with log-probabilities, each top one counting as one more.
pub const MAX_ECHOED_TOKENS: usize = 1 << 19;

/// The most names that a fleet serves.
pub const MAX_MODELS: usize = 256;

/// The services and their messages, for gRPC reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// The name under which a run's own model is served.
pub const LIVE: &str = "live";

/// A served name goes into logs and headers as it is.
pub fn check_model_name(name: &str) -> Result<(), String> {
    if (1..=256).contains(&name.len()) && !name.contains(char::is_control) {
        return Ok(());
    }
    let shown: String = name.chars().take(60).collect();
    Err(format!("{shown:?} cannot name a model: a name has 1 to 256 bytes, and no control characters"))
}

impl GenerateRequest {
    /// The choices that it asks for, for each prompt.
    pub fn choices_each(&self) -> u32 {
        self.n.unwrap_or(1)
    }

    /// The choices that it asks for, over all prompts.
    pub fn choices(&self) -> usize {
        self.prompts.len().saturating_mul(self.choices_each() as usize)
    }
}

impl Prompt {
    /// The bytes of its text, with all that a chat gives its template.
    pub fn text_bytes(&self) -> usize {
        let of_message = |message: &ChatMessage| message.role.len() + message.content.len() + message.extra.len();
        match &self.kind {
            Some(prompt::Kind::Text(text)) => text.len(),
            Some(prompt::Kind::Chat(chat)) => {
                chat.messages.iter().map(of_message).sum::<usize>() + chat.template_kwargs.len()
            }
            Some(prompt::Kind::Tokens(_)) | None => 0,
        }
    }
}

impl Status {
    /// Programs read a loss in this unit from fields of its own.
    const BITS_PER_BYTE: &str = "bits per byte";

    /// Stores the run's objective in the fields that are meant for it.
    pub fn set_objective(&mut self, objective: ObjectiveStatus) {
        if objective.unit == Self::BITS_PER_BYTE {
            self.train_bits_per_byte = objective.train;
            self.valid_bits_per_byte = objective.valid;
        } else {
            self.objective = Some(objective);
        }
    }

    /// The run's objective, from whichever fields hold it.
    pub fn any_objective(&self) -> ObjectiveStatus {
        self.objective.clone().unwrap_or_else(|| ObjectiveStatus {
            name: "loss".into(),
            unit: Self::BITS_PER_BYTE.into(),
            maximize: false,
            train: self.train_bits_per_byte,
            valid: self.valid_bits_per_byte,
        })
    }
}

impl FinishReason {
    /// The name that OpenAI's API and `brood generate` have for a reason's number.
    pub fn word_for(reason: i32) -> &'static str {
        if reason == Self::Stop as i32 { "stop" } else { "length" }
    }
}

impl Progress {
    /// At least one message, each of which fits a report.
    pub fn split(entries: Vec<ProgressEntry>) -> Vec<Self> {
        let mut messages = Vec::new();
        let mut last = Self::default();
        let mut bytes = 0;
        for entry in entries {
            let len = entry.encoded_len();
            if bytes > 0 && bytes + len > CHUNK_BYTES / 2 {
                messages.push(std::mem::take(&mut last));
                bytes = 0;
            }
            bytes += len;
            last.entries.push(entry);
        }
        messages.push(last);
        messages
    }
}

impl From<prompt::Kind> for Prompt {
    fn from(kind: prompt::Kind) -> Self {
        Self { kind: Some(kind) }
    }
}

/// Cuts `bytes` into chunks without copying them.
pub fn chunks(bytes: Bytes) -> impl Iterator<Item = Chunk> {
    let length = bytes.len();
    (0..length).step_by(CHUNK_BYTES).map(move |at| Chunk { bytes: bytes.slice(at..length.min(at + CHUNK_BYTES)) })
}

impl From<order::Kind> for Order {
    fn from(kind: order::Kind) -> Self {
        Self { kind: Some(kind) }
    }
}

impl From<report::Kind> for Report {
    fn from(kind: report::Kind) -> Self {
        Self { kind: Some(kind) }
    }
}
