//! Parses the C expressions that follow `print fmt:` in a tracepoint's format.

use super::TraceField;

/// The limit on nesting. The kernel's macros expand to about 20 levels.
const MAX_DEPTH: usize = 128;

/// Binary operators, from the loosest binding to the tightest.
const LEVELS: [&[&str]; 10] = [
    &["||"],
    &["&&"],
    &["|"],
    &["^"],
    &["&"],
    &["==", "!="],
    &["<=", ">=", "<", ">"],
    &["<<", ">>"],
    &["+", "-"],
    &["*", "/", "%"],
];

/// A C integer, widened to 64 bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Integer {
    pub bits: u64,
    pub unsigned: bool,
}

impl Integer {
    pub fn signed(bits: u64) -> Self {
        Self { bits, unsigned: false }
    }

    /// Converts to a type of 1 to 8 bytes.
    pub fn cast(self, bytes: usize, unsigned: bool) -> Self {
        let unused = 64 - 8 * bytes;
        let high = self.bits << unused;
        let bits = if unsigned { high >> unused } else { (high as i64 >> unused) as u64 };
        Self { bits, unsigned: unsigned && bytes == 8 }
    }

    pub fn unary(self, operator: char) -> Self {
        match operator {
            '-' => Self { bits: self.bits.wrapping_neg(), ..self },
            '~' => Self { bits: !self.bits, ..self },
            '!' => Self::signed((self.bits == 0).into()),
            _ => self,
        }
    }

    /// `None` where C leaves the result undefined.
    pub fn binary(self, operator: &str, other: Self) -> Option<Self> {
        let unsigned = self.unsigned || other.unsigned;
        let widen = |bits: u64| if unsigned { i128::from(bits) } else { (bits as i64).into() };
        let (a, b) = (widen(self.bits), widen(other.bits));
        let truth = |holds: bool| Some(Self::signed(holds.into()));
        let result = match operator {
            "||" => return truth(a != 0 || b != 0),
            "&&" => return truth(a != 0 && b != 0),
            "==" => return truth(a == b),
            "!=" => return truth(a != b),
            "<=" => return truth(a <= b),
            ">=" => return truth(a >= b),
            "<" => return truth(a < b),
            ">" => return truth(a > b),
            "|" => a | b,
            "^" => a ^ b,
            "&" => a & b,
            "<<" if other.bits < 64 => a << b,
            ">>" if other.bits < 64 => a >> b,
            "+" => a + b,
            "-" => a - b,
            "*" => a.wrapping_mul(b),
            "/" => a.checked_div(b)?,
            "%" => a.checked_rem(b)?,
            _ => return None,
        };
        Some(Self { bits: result as u64, unsigned })
    }
}

#[derive(Debug)]
pub enum Expression {
    Integer(Integer),
    Text(String),
    /// An index into the tracepoint's fields.
    Field(usize),
    /// A variable or an enumerator of the kernel, whose value the format does not give.
    Unknown,
    /// `field[index]`
    Element(usize, Box<Self>),
    Cast {
        bytes: usize,
        unsigned: bool,
        operand: Box<Self>,
    },
    Unary(char, Box<Self>),
    Binary(&'static str, Box<[Self; 2]>),
    /// `condition ? then : otherwise`
    Choice(Box<[Self; 3]>),
    Call(String, Vec<Self>),
    /// `{ 1, "name" }`
    Braces(Vec<Self>),
}

/// Parses the format string and its arguments. `None` for C that this parser does not support.
pub fn parse(text: &str, fields: &[TraceField]) -> Option<Vec<Expression>> {
    let mut parser = Parser { rest: text, fields, depth: 0 };
    let list = parser.list(Parser::choice)?;
    parser.rest.trim().is_empty().then_some(list)
}

fn is_word_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

/// The size of a type, and whether it is unsigned. `None` for a typedef that is not known.
pub fn integer_type(name: &str) -> Option<(usize, bool)> {
    let words = || name.split_whitespace().map(|word| word.trim_start_matches('_'));
    let has = |wanted: &str| words().any(|word| word == wanted);
    let sized = words().find_map(|word| {
        let digits = word.strip_prefix(['u', 's'])?;
        let index = ["8", "16", "32", "64"].iter().position(|known| *known == digits)?;
        Some((1 << index, word.starts_with('u')))
    });
    let keywords =
        [("char", 1), ("bool", 1), ("short", 2), ("long", 8), ("int", 4), ("unsigned", 4)];
    let plain = keywords.iter().find(|(word, _)| has(word)).map(|known| (known.1, has("unsigned")));
    if name.contains('*') { Some((8, true)) } else { sized.or(plain) }
}

struct Parser<'a> {
    rest: &'a str,
    fields: &'a [TraceField],
    depth: usize,
}

impl<'a> Parser<'a> {
    fn eat(&mut self, token: &str) -> Option<()> {
        self.rest = self.rest.trim_start().strip_prefix(token)?;
        Some(())
    }

    fn word(&mut self) -> &'a str {
        let text = self.rest.trim_start();
        let (word, rest) = text.split_at(text.find(|c| !is_word_char(c)).unwrap_or(text.len()));
        self.rest = rest;
        word
    }

    /// Enters one more level of nesting. `None` if that is too deep.
    fn descend(&mut self) -> Option<()> {
        self.depth += 1;
        if self.depth <= MAX_DEPTH { Some(()) } else { None }
    }

    fn list(&mut self, item: fn(&mut Self) -> Option<Expression>) -> Option<Vec<Expression>> {
        let mut items = vec![item(self)?];
        while self.eat(",").is_some() {
            items.push(item(self)?);
        }
        Some(items)
    }

    fn choice(&mut self) -> Option<Expression> {
        let condition = self.binary(0)?;
        if self.eat("?").is_none() {
            return Some(condition);
        }
        self.descend()?;
        let then = self.choice()?;
        self.eat(":")?;
        let otherwise = self.choice()?;
        self.depth -= 1;
        Some(Expression::Choice([condition, then, otherwise].into()))
    }

    /// The longest operator that comes next, with its level.
    fn next_operator(&self) -> Option<(usize, &'static str)> {
        let rest = self.rest.trim_start();
        let levels = LEVELS.iter().enumerate();
        let all = levels.flat_map(|(level, names)| names.iter().map(move |&name| (level, name)));
        all.filter(|(_, name)| rest.starts_with(name)).max_by_key(|(_, name)| name.len())
    }

    fn binary(&mut self, loosest: usize) -> Option<Expression> {
        let depth = self.depth;
        let mut left = self.unary()?;
        while let Some((level, operator)) = self.next_operator().filter(|next| next.0 >= loosest) {
            self.eat(operator)?;
            left = match (left, self.binary(level + 1)?) {
                (Expression::Integer(a), Expression::Integer(b)) => {
                    Expression::Integer(a.binary(operator, b)?)
                }
                (Expression::Unknown, Expression::Unknown | Expression::Integer(_))
                | (Expression::Integer(_), Expression::Unknown) => Expression::Unknown,
                operands => {
                    // A chain of operators deepens the tree as parentheses do.
                    self.descend()?;
                    Expression::Binary(operator, Box::new(operands.into()))
                }
            };
        }
        self.depth = depth;
        Some(left)
    }

    fn unary(&mut self) -> Option<Expression> {
        self.descend()?;
        self.rest = self.rest.trim_start();
        let first = self.rest.chars().next()?;
        let expression = if "-+~!".contains(first) {
            self.rest = &self.rest[1..];
            match self.unary()? {
                Expression::Integer(value) => Expression::Integer(value.unary(first)),
                Expression::Unknown => Expression::Unknown,
                operand => Expression::Unary(first, operand.into()),
            }
        } else if let Some(name) = self.cast() {
            match (integer_type(name), self.unary()?) {
                (None, operand) | (_, operand @ Expression::Unknown) => operand,
                (Some((bytes, unsigned)), Expression::Integer(value)) => {
                    Expression::Integer(value.cast(bytes, unsigned))
                }
                (Some((bytes, unsigned)), operand) => {
                    Expression::Cast { bytes, unsigned, operand: operand.into() }
                }
            }
        } else {
            self.primary(first)?
        };
        self.depth -= 1;
        Some(expression)
    }

    /// Consumes `(type)`. An unknown name in parentheses is a type if an operand follows.
    fn cast(&mut self) -> Option<&'a str> {
        let inside = self.rest.strip_prefix('(')?.trim_start();
        let (name, rest) = inside.split_at(inside.find(|c| !is_word_char(c) && !" *".contains(c))?);
        let rest = rest.strip_prefix(')')?.trim_start();
        let starts_operand = |c| is_word_char(c) || "(~\"".contains(c);
        let is_type = name.starts_with(|c: char| is_word_char(c) && !c.is_ascii_digit())
            && (integer_type(name).is_some() || rest.starts_with(starts_operand));
        if !is_type {
            return None;
        }
        self.rest = rest;
        Some(name)
    }

    fn primary(&mut self, first: char) -> Option<Expression> {
        match first {
            '(' => {
                self.eat("(")?;
                let inner = self.choice()?;
                self.eat(")")?;
                self.subscripted(inner)
            }
            '{' => {
                self.eat("{")?;
                let is_empty = self.rest.trim_start().starts_with('}');
                let items = if is_empty { Vec::new() } else { self.list(Self::choice)? };
                self.eat("}").map(|()| Expression::Braces(items))
            }
            '"' => {
                let mut text = String::new();
                while self.eat("\"").is_some() {
                    text += &self.quoted('"')?;
                }
                Some(Expression::Text(text))
            }
            '\'' => {
                self.eat("'")?;
                let code = self.quoted('\'')?.chars().next()?;
                Some(Expression::Integer(Integer::signed(code.into())))
            }
            '0'..='9' => self.number().map(Expression::Integer),
            _ => self.named(),
        }
    }

    fn quoted(&mut self, close: char) -> Option<String> {
        let mut text = String::new();
        let mut chars = self.rest.chars();
        loop {
            text.push(match chars.next()? {
                '\\' => match chars.next()? {
                    'n' => '\n',
                    't' => '\t',
                    '0' => '\0',
                    other => other,
                },
                c if c == close => break,
                c => c,
            });
        }
        self.rest = chars.as_str();
        Some(text)
    }

    fn number(&mut self) -> Option<Integer> {
        let word = self.word().to_ascii_lowercase();
        let digits = word.trim_end_matches(['u', 'l']);
        let bits = match digits.strip_prefix("0x") {
            Some(hex) => u64::from_str_radix(hex, 16),
            None => u64::from_str_radix(digits, if digits.starts_with('0') { 8 } else { 10 }),
        };
        Some(Integer { bits: bits.ok()?, unsigned: word.contains('u') })
    }

    fn field(&mut self) -> Option<Expression> {
        let name = self.word();
        self.fields.iter().position(|field| field.name == name).map(Expression::Field)
    }

    fn subscripted(&mut self, operand: Expression) -> Option<Expression> {
        match operand {
            Expression::Field(field) if self.eat("[").is_some() => {
                let index = self.choice()?;
                self.eat("]").map(|()| Expression::Element(field, index.into()))
            }
            // `(REC)->field`, in which `(REC)` has been parsed as an unknown name.
            Expression::Unknown if self.eat("->").is_some() => self.field(),
            other => Some(other),
        }
    }

    fn named(&mut self) -> Option<Expression> {
        let name = Some(self.word()).filter(|name| !name.is_empty())?;
        if name == "REC" && self.eat("->").is_some() {
            let field = self.field()?;
            return self.subscripted(field);
        }
        if self.eat("(").is_none() {
            return Some(Expression::Unknown);
        }
        let call = match name {
            "sizeof" => {
                let end = self.rest.find(')')?;
                let (bytes, _) = integer_type(&self.rest[..end])?;
                self.rest = &self.rest[end..];
                Expression::Integer(Integer { bits: bytes as u64, unsigned: true })
            }
            "__get_str" | "__get_rel_str" | "__get_dynamic_array" | "__get_rel_dynamic_array" => {
                self.field()?
            }
            _ if name.starts_with("__get_") => Expression::Call(name.into(), vec![self.field()?]),
            _ => Expression::Call(name.into(), self.list(Self::choice)?),
        };
        self.eat(")").map(|()| call)
    }
}
