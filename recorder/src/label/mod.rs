//! The labels that `--label` asks for. An expression is parsed once (`syntax`), and compiled
//! (`compile`) for each binary that has its variable, or for each site whose `arguments` it reads.

pub mod arguments;
mod compile;
pub mod go;
mod syntax;
#[cfg(test)]
mod tests;
pub mod text;

use recorder_common::labels::Origin;

pub use self::compile::compile;
pub use self::syntax::{Expression, Form};
use crate::format::labels::{Declared, GO};
use crate::near_misses::nearest;

const MAX_NAME_BYTES: usize = 32;

/// The labels that need no expression.
const BUILT_IN: [(&str, Origin); 4] = [
    ("object", Origin::Object),
    ("syscall", Origin::SystemCall),
    ("cmdline", Origin::CommandLine),
    (GO, Origin::Goroutine),
];

#[derive(Clone, Debug)]
pub struct Label {
    pub declared: Declared,
    /// It is `Argument` for the arguments of calls too.
    pub origin: Origin,
    /// `None` for a label that needs no expression.
    pub form: Option<Form>,
}

impl std::str::FromStr for Label {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let declared = |name: &str, expression: &str| Declared {
            name: name.into(),
            expression: expression.into(),
        };
        let Some((name, expression)) = text.split_once('=') else {
            let text = text.trim();
            if let Some(&(_, origin)) = BUILT_IN.iter().find(|(name, _)| *name == text) {
                return Ok(Self { declared: declared(text, text), origin, form: None });
            }
            return Err(match nearest(text, BUILT_IN.map(|it| it.0)) {
                Some(near) if near.len().abs_diff(text.len()) <= 2 => {
                    format!("did you mean `{near}`? Otherwise write NAME=EXPR")
                }
                _ => "write NAME=EXPR, such as 'query=str(debug_query_string)', or one of object, \
                      syscall, cmdline and go"
                    .into(),
            });
        };
        let (name, expression) = (name.trim(), expression.trim());
        let is_word = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
            && name.starts_with(|c: char| c.is_ascii_alphabetic());
        if !is_word || name.len() > MAX_NAME_BYTES {
            return Err(format!(
                "a label's name is a letter and then letters, digits or `_`, {MAX_NAME_BYTES} at most; \
                 rename it"
            ));
        } else if name == "comm" || name == GO {
            return Err(format!("`{name}` has a meaning of its own; give the label another name"));
        }
        if BUILT_IN.iter().any(|(built_in, _)| *built_in == expression) {
            return Err(format!(
                "write only `{expression}`, or for a variable of that name `{name}=({expression})`"
            ));
        } else if expression.contains("$arg") {
            return Err("write arg0, arg1 and so on without `$`".into());
        }
        let form = syntax::parse(expression)?;
        let origin = match form
            .roots()
            .map(|root| matches!(root, Expression::Argument(_)))
            .fold([0, 0], count)
        {
            [0, 0] => return Err("it is a constant; start from a variable, or from arg0".into()),
            [_, 0] => Origin::Variable,
            [0, _] => Origin::Argument,
            _ => {
                return Err("it mixes a variable with an argument; start from only one kind".into());
            }
        };
        Ok(Self { declared: declared(name, expression), origin, form: Some(form) })
    }
}

/// Counts the variables and the arguments that an expression starts from.
fn count(mut counts: [usize; 2], is_argument: bool) -> [usize; 2] {
    counts[usize::from(is_argument)] += 1;
    counts
}

impl Label {
    /// Whether a process must be looked at before the label can be read in it.
    pub fn needs_location(&self) -> bool {
        matches!(self.origin, Origin::Variable | Origin::Goroutine)
    }
}

impl std::fmt::Display for Label {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "--label {}", self.declared.name)
    }
}
