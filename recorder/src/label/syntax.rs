//! Parses a label's expression, which is a small part of C.
//!
//! ```text
//! form    = ("str" | "shape") "(" sum ["," sum] ")" | "hex" "(" sum ")" | sum
//! sum     = unary { ("+" | "-") number }
//! unary   = ("*" | "&" | "(" ["struct"] name "*" ")") unary | postfix
//! postfix = primary { ("->" | ".") name | "[" number "]" }
//! primary = name | "arg" number | number | [width] "(" sum ")"
//! width   = ("i" | "u") ("8" | "16" | "32" | "64")
//! ```

use crate::near_misses::nearest;
use crate::quantity;
use crate::text::printable;

const MAX_BYTES: usize = 1000;
/// The most operators and parentheses in an expression, which also bounds its depth.
const MAX_OPERATORS: usize = 64;

const FUNCTIONS: [&str; 11] =
    ["str", "shape", "hex", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Expression {
    Variable(String),
    Argument(usize),
    Constant(u64),
    /// `.name`. `->name` is that of a `Target`.
    Member(Box<Self>, String),
    /// `*`.
    Target(Box<Self>),
    /// `&`.
    Address(Box<Self>),
    Index(Box<Self>, u64),
    /// A sum, which is always in bytes.
    Offset(Box<Self>, u64),
    Integer {
        of: Box<Self>,
        bytes: u64,
        is_signed: bool,
    },
    /// A cast to a pointer to the type of this name.
    Cast(Box<Self>, String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Form {
    Number { value: Expression, is_hex: bool },
    Text { address: Expression, length: Option<Expression>, is_shaped: bool },
}

impl Expression {
    fn root(&self) -> &Self {
        match self {
            Self::Variable(_) | Self::Argument(_) | Self::Constant(_) => self,
            Self::Member(of, _)
            | Self::Target(of)
            | Self::Address(of)
            | Self::Index(of, _)
            | Self::Offset(of, _)
            | Self::Integer { of, .. }
            | Self::Cast(of, _) => of.root(),
        }
    }

    /// `a.b.c`, if that is all there is to it. Go's variables have such names.
    pub fn dotted_name(&self) -> Option<String> {
        match self {
            Self::Variable(name) => Some(name.clone()),
            Self::Member(of, name) => Some(format!("{}.{name}", of.dotted_name()?)),
            _ => None,
        }
    }
}

impl Form {
    /// The variables and arguments that it starts from.
    pub fn roots(&self) -> impl Iterator<Item = &Expression> {
        let parts = match self {
            Self::Number { value, .. } => [Some(value), None],
            Self::Text { address, length, .. } => [Some(address), length.as_ref()],
        };
        let roots = parts.into_iter().flatten().map(Expression::root);
        roots.filter(|root| !matches!(root, Expression::Constant(_)))
    }
}

/// The error is a message for the user.
pub fn parse(text: &str) -> Result<Form, String> {
    if text.len() > MAX_BYTES {
        return Err(format!("an expression is at most {MAX_BYTES} bytes long; shorten it"));
    }
    let mut parser = Parser { rest: text, operators: 0 };
    let form = parser.form()?;
    if parser.rest.trim().is_empty() { Ok(form) } else { Err(parser.expected("the end")) }
}

#[derive(Clone, Copy)]
struct Parser<'a> {
    rest: &'a str,
    operators: usize,
}

type Parsed<T = Expression> = Result<T, String>;

impl<'a> Parser<'a> {
    fn expected(&self, what: &str) -> String {
        match self.rest.trim() {
            "" => format!("expected {what} at the end"),
            rest => format!("expected {what} before `{}`", printable(rest.as_bytes())),
        }
    }

    fn eat(&mut self, token: &str) -> bool {
        self.rest.trim_start().strip_prefix(token).inspect(|rest| self.rest = rest).is_some()
    }

    fn expect(&mut self, token: &str) -> Parsed<()> {
        if self.eat(token) { Ok(()) } else { Err(self.expected(&format!("`{token}`"))) }
    }

    fn count_operator(&mut self) -> Parsed<()> {
        self.operators += 1;
        if self.operators > MAX_OPERATORS {
            return Err(format!(
                "an expression has at most {MAX_OPERATORS} operators; simplify it"
            ));
        }
        Ok(())
    }

    /// A name or a number. It is empty if neither follows.
    fn word(&mut self) -> &'a str {
        let rest = self.rest.trim_start();
        let is_of_word = |c: char| c.is_alphanumeric() || matches!(c, '_' | ':' | '$');
        let (word, rest) = rest.split_at(rest.find(|c| !is_of_word(c)).unwrap_or(rest.len()));
        self.rest = rest;
        word
    }

    fn name(&mut self) -> Parsed<String> {
        let before = *self;
        match self.word() {
            "" => Err(before.expected("a member's name")),
            name => Ok(name.into()),
        }
    }

    fn number(&mut self) -> Parsed<u64> {
        let before = *self;
        let is_negative = self.eat("-");
        let number = quantity::integer(self.word()).ok_or_else(|| before.expected("a number"))?;
        Ok(if is_negative { number.wrapping_neg() } else { number })
    }

    fn form(&mut self) -> Parsed<Form> {
        let mut ahead = *self;
        let function = ahead.word();
        if !matches!(function, "str" | "shape" | "hex") || !ahead.eat("(") {
            return Ok(Form::Number { value: self.sum()?, is_hex: false });
        }
        *self = ahead;
        let first = self.sum()?;
        let form = if function == "hex" {
            Form::Number { value: first, is_hex: true }
        } else {
            let length = if self.eat(",") { Some(self.sum()?) } else { None };
            Form::Text { address: first, length, is_shaped: function == "shape" }
        };
        self.expect(")").map(|()| form)
    }

    fn sum(&mut self) -> Parsed {
        let mut sum = self.unary()?;
        loop {
            let offset = if self.eat("+") {
                self.number()?
            } else if self.eat("-") {
                self.number()?.wrapping_neg()
            } else {
                return Ok(sum);
            };
            self.count_operator()?;
            sum = Expression::Offset(sum.into(), offset);
        }
    }

    /// Consumes a cast, and returns the name of its type.
    fn cast(&mut self) -> Option<String> {
        let mut ahead = *self;
        ahead.eat("(").then_some(())?;
        let name = match ahead.word() {
            "struct" | "union" | "class" => ahead.word(),
            name => name,
        };
        (!name.is_empty() && ahead.eat("*") && ahead.eat(")")).then(|| {
            *self = ahead;
            name.into()
        })
    }

    fn unary(&mut self) -> Parsed {
        self.count_operator()?;
        if self.eat("*") {
            Ok(Expression::Target(self.unary()?.into()))
        } else if self.eat("&") {
            Ok(Expression::Address(self.unary()?.into()))
        } else if let Some(name) = self.cast() {
            Ok(Expression::Cast(self.unary()?.into(), name))
        } else {
            self.postfix()
        }
    }

    fn postfix(&mut self) -> Parsed {
        let mut inner = self.primary()?;
        loop {
            inner = if self.eat("->") {
                Expression::Member(Expression::Target(inner.into()).into(), self.name()?)
            } else if self.eat(".") {
                Expression::Member(inner.into(), self.name()?)
            } else if self.eat("[") {
                let index = self.number()?;
                self.expect("]")?;
                Expression::Index(inner.into(), index)
            } else {
                return Ok(inner);
            };
            self.count_operator()?;
        }
    }

    fn primary(&mut self) -> Parsed {
        let mut before = *self;
        let word = self.word();
        if self.eat("(") {
            let width = integer_width(word)?;
            let of = self.sum()?;
            self.expect(")")?;
            return Ok(match width {
                Some((bytes, is_signed)) => Expression::Integer { of: of.into(), bytes, is_signed },
                None => of,
            });
        }
        let argument =
            word.strip_prefix("arg").filter(|it| it.bytes().all(|it| it.is_ascii_digit()));
        match argument.and_then(|digits| digits.parse().ok()) {
            Some(number) => Ok(Expression::Argument(number)),
            None if word.is_empty() => {
                Err(before.expected("a variable, or an argument such as arg0"))
            }
            None if word.starts_with(|c: char| c.is_ascii_digit()) => {
                before.number().map(Expression::Constant)
            }
            None => Ok(Expression::Variable(word.into())),
        }
    }
}

/// The size and the signedness that a function converts to. `None` for plain parentheses.
fn integer_width(function: &str) -> Parsed<Option<(u64, bool)>> {
    match FUNCTIONS.iter().position(|known| *known == function) {
        _ if function.is_empty() => Ok(None),
        Some(index @ 3..) => Ok(Some((1 << ((index - 3) % 4), function.starts_with('i')))),
        Some(_) => Err(format!("{function}() must be around the whole expression; move it out")),
        None => Err(match nearest(function, FUNCTIONS) {
            Some(near) => format!("there is no {function}(); did you mean {near}()?"),
            None => format!("there is no {function}(); use one of {}", FUNCTIONS.join(", ")),
        }),
    }
}
