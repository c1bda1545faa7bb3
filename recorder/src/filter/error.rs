//! Errors in a filter, which are shown with carets under the offending text.

use std::fmt;
use std::ops::Range;

/// A range of bytes in a filter's text.
pub type Span = Range<usize>;

/// How much of a long filter is shown on each side of the error, in characters.
const CONTEXT: usize = 50;

/// A message about a span of a filter's text. [`Error`] adds the text itself.
#[derive(Debug)]
pub struct Fault {
    pub span: Span,
    pub message: String,
}

impl Fault {
    pub fn empty_range(start: &Span, end: &Span) -> Self {
        let message = "this range is empty: `a..b` stops before b, `a..=b` includes it";
        Self::new(&(start.start..end.end), message)
    }

    pub fn new(span: &Span, message: impl Into<String>) -> Self {
        Self { span: span.clone(), message: message.into() }
    }
}

#[derive(Debug, thiserror::Error)]
pub struct Error {
    pub text: String,
    pub fault: Fault,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Fault { span, message } = &self.fault;
        let shown = |text: &str| -> Vec<char> {
            text.chars().map(|c| if c.is_control() { ' ' } else { c }).collect()
        };
        let (before, after) = (shown(&self.text[..span.start]), shown(&self.text[span.start..]));
        let carets = self.text[span.clone()].chars().count().clamp(1, CONTEXT);
        let hidden = before.len().saturating_sub(CONTEXT);
        let lead = if hidden > 0 { "..." } else { "" };
        let line: String = before[hidden..].iter().chain(after.iter().take(2 * CONTEXT)).collect();
        let indent = lead.len() + before.len() - hidden;
        write!(
            f,
            "bad filter: {message}\n    {lead}{line}\n    {:indent$}{}",
            "",
            "^".repeat(carets)
        )
    }
}
