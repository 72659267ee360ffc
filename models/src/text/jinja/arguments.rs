//! Python's rules for arguments: each may be given by its position or by its name.

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind, Value};

use super::{Result, invalid};

/// The argument for each of the parameters `names`, where there is one.
pub(super) fn bind_all(arguments: &[Value], names: &[&str]) -> Result<Vec<Option<Value>>> {
    let keywords = arguments.last().and_then(|last| Kwargs::try_from(last.clone()).ok().filter(|_| last.is_kwargs()));
    let positional = &arguments[..arguments.len() - usize::from(keywords.is_some())];
    if positional.len() > names.len() {
        return Err(ErrorKind::TooManyArguments.into());
    }
    let mut bound: Vec<_> = (0..names.len()).map(|index| positional.get(index).cloned()).collect();
    let Some(keywords) = keywords else { return Ok(bound) };
    for keyword in keywords.args() {
        match names.iter().position(|name| *name == keyword) {
            Some(index) if bound[index].is_none() => bound[index] = Some(keywords.peek(keyword)?),
            _ => return Err(invalid(format!("unexpected argument {keyword}"))),
        }
    }
    Ok(bound)
}

/// The same, for parameters whose default `None` asks for too.
pub(super) fn bind<const N: usize>(arguments: &[Value], names: [&str; N]) -> Result<[Argument; N]> {
    let mut bound = bind_all(arguments, &names)?;
    Ok(std::array::from_fn(|index| Argument(bound[index].take().filter(|value| !value.is_none()))))
}

pub(super) struct Argument(pub(super) Option<Value>);

impl Argument {
    pub(super) fn is_true(&self) -> bool {
        self.0.as_ref().is_some_and(Value::is_true)
    }

    pub(super) fn value(&self) -> Result<&Value> {
        self.0.as_ref().ok_or_else(|| Error::from(ErrorKind::MissingArgument))
    }

    pub(super) fn text(&self) -> Result<&str> {
        self.value()?.as_str().ok_or_else(|| invalid("expected a string"))
    }

    pub(super) fn optional_text(&self) -> Result<Option<&str>> {
        self.0.as_ref().map(|_| self.text()).transpose()
    }

    pub(super) fn integer_or(&self, default: i64) -> Result<i64> {
        self.0.clone().map_or(Ok(default), i64::try_from)
    }

    /// A width or a count, which is 0 where the argument is negative.
    pub(super) fn size_or(&self, default: i64) -> Result<usize> {
        Ok(self.integer_or(default)?.try_into().unwrap_or(0))
    }
}
