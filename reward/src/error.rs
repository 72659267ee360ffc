//! How a reward can fail.

use std::fmt::{self, Display};
use std::sync::Arc;
use std::time::Duration;

use brood_corpus::records::list_names;
use serde::Deserialize;

use crate::job::Answer;

/// Of a prompt or an answer, a message shows this many characters at each end.
const EXCERPT_CHARS: usize = 300;

/// A failure, in words for the user.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// A reward, a weight or the Python is named wrongly.
    #[error("{0}")]
    Usage(String),
    /// A function could not be loaded.
    #[error("cannot load the reward {reward}: {cause}")]
    Load {
        /// Its name.
        reward: String,
        /// Why, with any traceback.
        cause: String,
    },
    /// A function has a parameter that the data has no column for.
    #[error("the reward {reward} needs a column {column:?}, which the data lacks (found {}); {advice}", list_names(.found))]
    MissingColumn {
        /// Its name.
        reward: String,
        /// What it needs.
        column: String,
        /// The data's columns.
        found: Vec<String>,
        /// What to do.
        advice: String,
    },
    /// A reward failed on an answer, under [`crate::OnError::Stop`].
    #[error("{0}")]
    Failed(Arc<Failure>),
    /// A URL cannot be reached, or refuses whatever it is sent. No answer is at fault, so none is skipped for it.
    #[error("the reward {reward} is unavailable: {cause}")]
    Unavailable {
        /// Its name.
        reward: String,
        /// Why.
        cause: String,
    },
    /// The caller gave up waiting.
    #[error("scoring was cancelled")]
    Cancelled,
    /// The system would not give a thread, a process or a file.
    #[error("cannot run the rewards: {0}")]
    System(String),
}

/// The result of loading or calling rewards.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// Whether the user can fix it in the command, the data or the reward.
    pub fn is_usage(&self) -> bool {
        !matches!(self, Self::Cancelled | Self::System(_))
    }

    pub(crate) fn system(cause: impl Display) -> Self {
        Self::System(cause.to_string())
    }
}

/// A reward's failure on one answer.
#[derive(Debug)]
pub struct Failure {
    /// The reward's name.
    pub reward: String,
    /// What it did.
    pub fault: Fault,
    /// The answer, and with it the prompt and its place.
    pub answer: Arc<Answer>,
    /// Above 1, the reward failed on that many answers together but on none alone, and `answer` is the first of them.
    pub batch_len: usize,
}

/// What a reward did wrong. The host script reports the first five under these names.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fault {
    /// It raised an exception. This is the traceback.
    Raised(String),
    /// It returned NaN or an infinity, as shown.
    NotFinite(String),
    /// It returned this for an answer.
    NotANumber(String),
    /// It returned this for a batch.
    NotAList(String),
    /// It returned too many values or too few.
    WrongLength {
        /// The answers that it was given.
        expected: usize,
        /// The values that it returned.
        returned: usize,
    },
    /// It did not return in time.
    TimedOut {
        /// The timeout.
        after: Duration,
        /// Where it was then, if that is known.
        traceback: String,
    },
    /// Its process ended.
    Died {
        /// How.
        status: String,
        /// Where it was then, if that is known.
        traceback: String,
    },
    /// Its server failed on the request.
    Server {
        /// The HTTP status, unless the server closed the connection without one.
        status: Option<u16>,
        /// The start of the response's body, or what went wrong.
        detail: String,
    },
}

impl Fault {
    /// Whether a sound reward may do this just because brood made its batch too large.
    pub(crate) fn may_be_due_to_size(&self) -> bool {
        matches!(self, Self::TimedOut { .. } | Self::Server { status: Some(413), .. })
    }

    /// The Python traceback, or nothing.
    pub fn traceback(&self) -> &str {
        match self {
            Self::Raised(traceback) | Self::TimedOut { traceback, .. } | Self::Died { traceback, .. } => traceback,
            _ => "",
        }
    }
}

/// It follows the reward's name, and leaves out the traceback.
impl Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Raised(_) => f.write_str("raised an exception"),
            Self::NotFinite(value) => write!(f, "returned {value} (a reward must be finite, or None for no score)"),
            Self::NotANumber(value) => write!(f, "returned {value} (a reward must be a number, or None for no score)"),
            Self::NotAList(value) => {
                write!(f, "returned {value} (it must return a list, with a value for each answer)")
            }
            Self::WrongLength { expected, returned } => {
                write!(f, "returned a list of length {returned}, not {expected} (it must have a value for each answer)")
            }
            Self::TimedOut { after, .. } => {
                write!(f, "did not return in {} s (if it is only slow, raise --reward-timeout)", after.as_secs_f64())
            }
            Self::Died { status, .. } => write!(f, "ended its process ({status})"),
            Self::Server { status: Some(status), detail } => write!(f, "answered with HTTP {status} ({detail:?})"),
            Self::Server { status: None, detail } => write!(f, "gave no response ({detail})"),
        }
    }
}

impl Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { reward, fault, answer, batch_len } = self;
        write!(f, "the reward {reward} {fault} on ")?;
        match batch_len {
            1 => write!(f, "the answer to {}", answer.example.place())?,
            _ => write!(
                f,
                "{batch_len} answers together, but on none alone; the first is to {}",
                answer.example.place()
            )?,
        }
        write!(f, "\n  prompt: {}", excerpt(answer.example.prompt_json().as_json()))?;
        write!(f, "\n  answer: {}", excerpt(&format!("{:?}", answer.completion)))?;
        match fault.traceback().trim_end() {
            "" => Ok(()),
            traceback => write!(f, "\n{traceback}"),
        }
    }
}

/// Both ends of a long text: a system prompt comes first, and the question or the result last.
pub(crate) fn excerpt(text: &str) -> String {
    let start = text.char_indices().nth(EXCERPT_CHARS);
    let end = text.char_indices().nth_back(EXCERPT_CHARS);
    match (start, end) {
        (Some((start, _)), Some((end, _))) if start < end => format!("{} … {}", &text[..start], &text[end..]),
        _ => text.to_owned(),
    }
}
