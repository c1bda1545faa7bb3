//! Parses a filter's text. Terms and values stay plain words here, and `bind` interprets them.
//!
//! ```text
//! list  = any { "," any }
//! any   = all { ("||" | "or") all }
//! all   = unary { ("&&" | "and") unary }
//! unary = ("!" | "not") unary | "(" list ")" | test
//! test  = term operator value | term ["not"] "in" (range | "{" range { "," range } "}")
//! range = value [(".." | "..=") value]
//! ```

use std::fmt;

use recorder_common::program::MAX_TESTS;

use super::error::{Fault, Span};

pub const MAX_NESTING: usize = 64;

#[derive(Debug)]
pub struct Expression {
    pub span: Span,
    pub shape: Shape,
}

impl Expression {
    pub fn has_term(&self, name: &str) -> bool {
        match &self.shape {
            Shape::Test(test) => test.term_name() == name,
            Shape::Not(inner) => inner.has_term(name),
            Shape::All(parts) | Shape::Any(parts) => parts.iter().any(|part| part.has_term(name)),
        }
    }
}

#[derive(Debug)]
pub enum Shape {
    Test(Comparison),
    Not(Box<Expression>),
    All(Vec<Expression>),
    Any(Vec<Expression>),
}

#[derive(Debug)]
pub struct Comparison {
    pub term: Word,
    pub operator: Operator,
    pub value: Word,
}

impl Comparison {
    /// The term in lower case, without the prefix that tells it from a tracepoint's field.
    pub fn term_name(&self) -> String {
        let name = self.term.text.to_lowercase();
        name.strip_prefix("sample.").unwrap_or(&name).to_owned()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Operator {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    /// `&`.
    AnyBit,
    Matches,
    NotMatches,
    Under,
    /// `in VALUE..END`, or `in VALUE..=END` if it is inclusive.
    Range {
        end: Word,
        inclusive: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Word {
    pub text: String,
    pub quoted: bool,
    pub span: Span,
}

/// Longer spellings come before their prefixes.
const OPERATORS: &[(&str, Operator)] = &[
    ("==", Operator::Equal),
    ("=~", Operator::Matches),
    ("!=", Operator::NotEqual),
    ("!~", Operator::NotMatches),
    ("<=", Operator::LessOrEqual),
    (">=", Operator::GreaterOrEqual),
    ("=", Operator::Equal),
    ("<", Operator::Less),
    (">", Operator::Greater),
    ("&", Operator::AnyBit),
    ("~", Operator::Matches),
    ("under", Operator::Under),
];

/// Pairs of opening and closing quotes, including the typographic ones that word processors insert.
const QUOTES: [(char, char); 6] =
    [('"', '"'), ('\'', '\''), ('“', '”'), ('‘', '’'), ('„', '“'), ('«', '»')];

impl fmt::Display for Word {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.quoted {
            write!(f, "\"{}\"", self.text.replace('"', "\\\""))
        } else {
            f.write_str(&self.text)
        }
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { term, operator, value } = self;
        match operator {
            Operator::Range { end, inclusive } => {
                write!(f, "{term} in {value}..{}{end}", if *inclusive { "=" } else { "" })
            }
            _ => {
                let token = OPERATORS
                    .iter()
                    .find(|(_, known)| known == operator)
                    .map_or("", |found| found.0);
                write!(f, "{term} {token} {value}")
            }
        }
    }
}

type Parsed<T = Expression> = Result<T, Fault>;

/// `tests` counts the tests of all the texts that make up one filter.
pub fn parse(text: &str, tests: &mut usize) -> Parsed {
    let mut parser = Parser { text, at: 0, depth: 0, tests };
    let expression = parser.list()?;
    match parser.rest().chars().next() {
        None => Ok(expression),
        Some(')') => Err(parser.fault("this `)` closes nothing; remove it")),
        Some('|' | '&' | ';') => Err(parser.fault("join tests with `&&`, `||` or `,`")),
        Some('(') => Err(parser.fault("quote a name that has parentheses, or leave them out")),
        Some(_) => {
            Err(parser.fault("expected `,`, `&&`, `||` or the end; quote a value that has spaces"))
        }
    }
}

fn is_name_char(c: char) -> bool {
    c.is_alphanumeric() || matches!(c, '_' | '.')
}

struct Parser<'a> {
    text: &'a str,
    at: usize,
    depth: usize,
    tests: &'a mut usize,
}

impl<'a> Parser<'a> {
    /// The text from the next token on.
    fn rest(&self) -> &'a str {
        self.text[self.at..].trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}')
    }

    fn next_token_at(&self) -> usize {
        self.text.len() - self.rest().len()
    }

    fn fault(&self, message: impl Into<String>) -> Fault {
        let at = self.next_token_at();
        Fault::new(&(at..at), message)
    }

    /// Consumes a symbol, or a keyword in any letter case.
    fn eat(&mut self, token: &str) -> bool {
        let found = self.rest().split_at_checked(token.len()).is_some_and(|(head, tail)| {
            let runs_on = token.ends_with(char::is_alphabetic) && tail.starts_with(is_name_char);
            head.eq_ignore_ascii_case(token) && !runs_on
        });
        if found {
            self.at = self.next_token_at() + token.len();
        }
        found
    }

    fn node(&self, start: usize, shape: Shape) -> Expression {
        Expression { span: start..self.at, shape }
    }

    /// Parses one or more operands with any of `separators` between them.
    fn joined(
        &mut self,
        separators: &[&str],
        join: fn(Vec<Expression>) -> Shape,
        mut operand: impl FnMut(&mut Self) -> Parsed,
    ) -> Parsed {
        let start = self.next_token_at();
        let mut operands = vec![operand(self)?];
        while separators.iter().any(|separator| self.eat(separator)) {
            operands.push(operand(self)?);
        }
        Ok(if operands.len() == 1 { operands.remove(0) } else { self.node(start, join(operands)) })
    }

    fn list(&mut self) -> Parsed {
        self.joined(&[","], Shape::All, |parser| {
            parser.joined(&["||", "or"], Shape::Any, |parser| {
                parser.joined(&["&&", "and"], Shape::All, Self::unary)
            })
        })
    }

    fn unary(&mut self) -> Parsed {
        let start = self.next_token_at();
        let mut negated = false;
        while self.eat("!") || self.eat("not") {
            negated = !negated;
        }
        let operand = if self.rest().starts_with('(') { self.group()? } else { self.test()? };
        Ok(if negated { self.node(start, Shape::Not(operand.into())) } else { operand })
    }

    fn group(&mut self) -> Parsed {
        if self.depth == MAX_NESTING {
            return Err(self.fault(format!(
                "parentheses nest at most {MAX_NESTING} deep; flatten the filter"
            )));
        }
        let start = self.next_token_at();
        self.eat("(");
        self.depth += 1;
        let inner = self.list()?;
        self.depth -= 1;
        if !self.eat(")") {
            return Err(self.fault("expected `)`"));
        }
        Ok(self.node(start, inner.shape))
    }

    fn test(&mut self) -> Parsed {
        let start = self.next_token_at();
        let len = self.rest().find(|c| !is_name_char(c)).unwrap_or(self.rest().len());
        if len == 0 {
            return Err(self.fault("expected a test, such as `addr >= 0x1000`"));
        }
        let term = self.take(len);
        if let Some((_, operator)) = OPERATORS.iter().find(|(token, _)| self.eat(token)) {
            let value = self.value(false)?;
            return self.comparison(start, Comparison { term, operator: operator.clone(), value });
        }
        let negated = self.eat("not");
        if !self.eat("in") {
            let operators = "`==`, `!=`, `<`, `<=`, `>`, `>=`, `&`, `~`, `!~` or `in`";
            return Err(
                self.fault(format!("expected an operator after `{}`: {operators}", term.text))
            );
        }
        if self.rest().starts_with(['(', '[']) {
            return Err(self.fault("a set goes in braces: `in {a, b}`"));
        }
        let members = if self.eat("{") {
            let members = self.joined(&[","], Shape::Any, |parser| parser.member(&term))?;
            if !self.eat("}") {
                return Err(self.fault("expected `,` or `}`"));
            }
            members
        } else {
            self.member(&term)?
        };
        Ok(self.node(start, if negated { Shape::Not(members.into()) } else { members.shape }))
    }

    /// Parses a value or a range after `in`.
    fn member(&mut self, term: &Word) -> Parsed {
        let value = self.value(true)?;
        let inclusive = self.eat("..=");
        let operator = if inclusive || self.eat("..") {
            Operator::Range { end: self.value(true)?, inclusive }
        } else {
            Operator::Equal
        };
        self.comparison(value.span.start, Comparison { term: term.clone(), operator, value })
    }

    fn comparison(&mut self, start: usize, comparison: Comparison) -> Parsed {
        let node = self.node(start, Shape::Test(comparison));
        *self.tests += 1;
        if *self.tests > MAX_TESTS {
            let message = format!("a filter has at most {MAX_TESTS} tests; use a range or a glob");
            return Err(Fault::new(&node.span, message));
        }
        Ok(node)
    }

    fn value(&mut self, in_range: bool) -> Parsed<Word> {
        let rest = self.rest();
        if let Some(&(open, close)) = QUOTES.iter().find(|(open, _)| rest.starts_with(*open)) {
            return self.quoted(open, close);
        }
        let ends_word = |c: char| c.is_whitespace() || ",(){}|&\"'".contains(c);
        let word = &rest[..rest.find(ends_word).unwrap_or(rest.len())];
        let len = if in_range { word.find("..").unwrap_or(word.len()) } else { word.len() };
        if len == 0 || word.starts_with(['=', '<', '>', '!', '~']) {
            return Err(self.fault("expected a value"));
        }
        Ok(self.take(len))
    }

    /// Parses a quoted value. A backslash escapes the closing quote. Any other backslash is kept,
    /// since it may be an escape in a glob.
    fn quoted(&mut self, open: char, close: char) -> Parsed<Word> {
        let start = self.next_token_at();
        let inside = start + open.len_utf8();
        let mut text = String::new();
        let mut chars = self.text[inside..].char_indices();
        while let Some((index, c)) = chars.next() {
            if c == close {
                self.at = inside + index + close.len_utf8();
                return Ok(Word { text, quoted: true, span: start..self.at });
            }
            let after_backslash = if c == '\\' { chars.next() } else { None };
            match after_backslash {
                Some((_, escaped)) if escaped == close => text.push(close),
                Some((_, escaped)) => text.extend([c, escaped]),
                None => text.push(c),
            }
        }
        Err(self.fault(format!("this quote is never closed; end the value with {close}")))
    }

    fn take(&mut self, len: usize) -> Word {
        let start = self.next_token_at();
        self.at = start + len;
        Word { text: self.text[start..self.at].to_owned(), quoted: false, span: start..self.at }
    }
}
