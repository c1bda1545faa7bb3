//! Prints a tracepoint's raw data by evaluating its `print fmt`, or else as `name=value` pairs.

use std::borrow::Cow;

use super::conversion::{self, Conversion, Count, Piece, hex};
use super::expression::{self, Expression, Integer};
use super::{FieldValue, TraceField, Tracepoint};
use crate::format::cursor::until_nul;

/// If a format prints more than this for one sample, `name=value` pairs are printed instead. Their
/// data has the same limit.
const MAX_TEXT_BYTES: usize = 1 << 18;

/// Looks up the kernel addresses that appear in raw data.
pub trait KernelLookup {
    /// The function at an address, and the offset into it.
    fn function(&self, address: u64) -> Option<(Cow<'_, [u8]>, u64)>;
    fn constant_string(&self, address: u64) -> Option<&[u8]>;
}

pub struct TracePrinter {
    fields: Vec<TraceField>,
    format: Option<(Vec<Piece>, Vec<Expression>)>,
}

impl TracePrinter {
    pub fn new(tracepoint: Tracepoint) -> Self {
        let format = tracepoint.text.split_once("\nprint fmt:").and_then(|(_, text)| {
            let mut arguments = expression::parse(text, &tracepoint.fields)?;
            let Expression::Text(format) = arguments.remove(0) else { return None };
            Some((conversion::parse(format.trim_end_matches('\n'))?, arguments))
        });
        Self { fields: tracepoint.fields, format }
    }

    /// The fields in the raw data, without the `common_` fields that all tracepoints have.
    pub fn values<'a>(
        &'a self,
        raw: &'a [u8],
    ) -> impl Iterator<Item = (&'a TraceField, FieldValue<'a>)> {
        let mut bytes = 0;
        let own = self.fields.iter().filter(|field| !field.name.starts_with("common_"));
        own.filter_map(|field| Some((field, field.value(raw)?))).take_while(move |(_, value)| {
            if let FieldValue::Text(data) | FieldValue::Bytes(data) = value {
                bytes += data.len();
            }
            bytes <= MAX_TEXT_BYTES
        })
    }

    /// The result is not escaped, and can contain any bytes that the traced program chose.
    pub fn text(&self, raw: &[u8], kernel: &dyn KernelLookup) -> Vec<u8> {
        let hit = Hit { fields: &self.fields, raw, kernel };
        let formatted = self.format.as_ref().and_then(|(pieces, rest)| hit.format(pieces, rest));
        formatted.unwrap_or_else(|| self.pairs(raw))
    }

    fn pairs(&self, raw: &[u8]) -> Vec<u8> {
        let pair = |(field, value): (&TraceField, FieldValue)| {
            let value: Cow<[u8]> = match value {
                FieldValue::Number(n) if field.is_pointer() => {
                    format!("{n:#x}").into_bytes().into()
                }
                FieldValue::Number(n) => n.to_string().into_bytes().into(),
                FieldValue::Text(text) => text.into(),
                FieldValue::Bytes(bytes) => {
                    format!("ARRAY[{}]", hex(bytes, ", ")).into_bytes().into()
                }
            };
            [field.name.as_bytes(), b"=", &value].concat()
        };
        self.values(raw).map(pair).collect::<Vec<_>>().join(&b' ')
    }
}

enum Value<'a> {
    Integer(Integer),
    Bytes(Cow<'a, [u8]>),
}

impl From<String> for Value<'_> {
    fn from(text: String) -> Self {
        Self::Bytes(text.into_bytes().into())
    }
}

/// One sample of a tracepoint. Its methods return `None` for anything that cannot be evaluated.
struct Hit<'a> {
    fields: &'a [TraceField],
    raw: &'a [u8],
    kernel: &'a dyn KernelLookup,
}

impl<'a> Hit<'a> {
    fn format(&self, pieces: &[Piece], arguments: &'a [Expression]) -> Option<Vec<u8>> {
        let mut out = Vec::with_capacity(128);
        let mut arguments = arguments.iter();
        for piece in pieces {
            match piece {
                Piece::Literal(text) => out.extend_from_slice(text.as_bytes()),
                Piece::Conversion(conversion) => {
                    let mut count = |count| match count {
                        Count::Absent => Some(None),
                        Count::Fixed(count) => Some(Some(count)),
                        Count::Argument => Some(Some(self.size(arguments.next()?)?)),
                    };
                    let width = count(conversion.width)?.unwrap_or(0);
                    let precision = count(conversion.precision)?;
                    let value = self.value(arguments.next()?)?;
                    let text = self.convert(conversion, value, width, precision)?;
                    conversion.pad(&mut out, &text, width);
                }
            }
            if out.len() > MAX_TEXT_BYTES {
                return None;
            }
        }
        Some(out)
    }

    fn convert(
        &self,
        conversion: &Conversion,
        value: Value<'a>,
        width: usize,
        precision: Option<usize>,
    ) -> Option<Cow<'a, [u8]>> {
        let owned = |text: String| Cow::Owned(text.into_bytes());
        Some(match (conversion.letter, value) {
            ('s', Value::Bytes(bytes)) => {
                let len = until_nul(&bytes).len().min(precision.unwrap_or(usize::MAX));
                match bytes {
                    Cow::Borrowed(bytes) => bytes[..len].into(),
                    Cow::Owned(bytes) => bytes[..len].to_vec().into(),
                }
            }
            ('s', Value::Integer(Integer { bits, .. })) => {
                let known = self.kernel.constant_string(bits);
                known.map_or_else(|| owned(format!("{bits:x}")), Cow::Borrowed)
            }
            ('p', Value::Bytes(bytes)) => owned(conversion.pointee(&bytes, self.is_big_endian())?),
            ('p', Value::Integer(address)) => self.pointer(&conversion.extension, address.bits),
            ('c', Value::Integer(code)) => vec![code.bits as u8].into(),
            (_, Value::Integer(value)) => owned(conversion.integer(value, width, precision)),
            (_, Value::Bytes(_)) => return None,
        })
    }

    fn pointer(&self, extension: &str, address: u64) -> Cow<'a, [u8]> {
        let is_code = matches!(extension, "s" | "S" | "f" | "F");
        let function = if is_code { self.kernel.function(address) } else { None };
        match function {
            Some((name, _)) if matches!(extension, "s" | "f") => name,
            Some((name, offset)) => [&name, format!("+{offset:#x}").as_bytes()].concat().into(),
            None if address == 0 => b"(nil)".into(),
            None => format!("{address:#x}").into_bytes().into(),
        }
    }

    fn is_big_endian(&self) -> bool {
        self.fields.first().is_some_and(|field| field.big_endian)
    }

    fn integer(&self, expression: &'a Expression) -> Option<Integer> {
        match self.value(expression)? {
            Value::Integer(value) => Some(value),
            Value::Bytes(_) => None,
        }
    }

    fn size(&self, expression: &'a Expression) -> Option<usize> {
        self.integer(expression).map(|value| value.bits as usize)
    }

    fn bytes(&self, expression: &'a Expression) -> Option<Cow<'a, [u8]>> {
        match self.value(expression)? {
            Value::Bytes(bytes) => Some(bytes),
            Value::Integer(_) => None,
        }
    }

    fn value(&self, expression: &'a Expression) -> Option<Value<'a>> {
        Some(Value::Integer(match expression {
            Expression::Integer(value) => *value,
            Expression::Text(text) => return Some(Value::Bytes(text.as_bytes().into())),
            Expression::Field(index) => match &self.fields[*index] {
                field if field.is_number() => field.integer(field.bytes(self.raw)?),
                field => return Some(Value::Bytes(field.bytes(self.raw)?.into())),
            },
            // As in perf. `page=%p` thus shows the frame number, without the kernel's base.
            Expression::Unknown => Integer::default(),
            Expression::Element(field, index) => {
                let field = &self.fields[*field];
                field.elements(field.bytes(self.raw)?).nth(self.size(index)?)?
            }
            Expression::Cast { bytes, unsigned, operand } => match self.value(operand)? {
                Value::Integer(value) => value.cast(*bytes, *unsigned),
                array => return Some(array),
            },
            Expression::Unary(operator, operand) => self.integer(operand)?.unary(*operator),
            Expression::Binary(operator, operands) => {
                self.integer(&operands[0])?.binary(operator, self.integer(&operands[1])?)?
            }
            Expression::Choice(parts) => {
                return self.value(&parts[if self.integer(&parts[0])?.bits != 0 { 1 } else { 2 }]);
            }
            Expression::Call(name, arguments) => return self.call(name, arguments),
            Expression::Braces(_) => return None,
        }))
    }

    fn call(&self, name: &str, arguments: &'a [Expression]) -> Option<Value<'a>> {
        Some(match (name.trim_end_matches("_u64"), arguments) {
            ("__print_symbolic", [value, table @ ..]) => {
                let bits = self.integer(value)?.bits;
                match entries(table).find(|entry| entry.0 == bits) {
                    Some((_, name)) => Value::Bytes(name.as_bytes().into()),
                    None => format!("{bits:#x}").into(),
                }
            }
            ("__print_flags", [value, Expression::Text(separator), table @ ..]) => {
                flags(self.integer(value)?.bits, separator, table).into()
            }
            ("__print_hex" | "__print_hex_str", [data, len]) => {
                let separator = if name == "__print_hex" { " " } else { "" };
                hex(self.bytes(data)?.get(..self.size(len)?)?, separator).into()
            }
            ("__print_array", [Expression::Field(field), count, _]) => {
                let field = &self.fields[*field];
                let elements = field.elements(field.bytes(self.raw)?).take(self.size(count)?);
                let texts: Vec<_> = elements.map(|value| format!("{:#x}", value.bits)).collect();
                format!("{{{}}}", texts.join(",")).into()
            }
            ("__get_dynamic_array_len" | "__get_rel_dynamic_array_len", [field]) => {
                Value::Integer(Integer::signed(self.bytes(field)?.len() as u64))
            }
            ("__builtin_expect", [value, _]) => self.value(value)?,
            _ => return None,
        })
    }
}

/// The `{ value, "name" }` pairs whose values are known.
fn entries(table: &[Expression]) -> impl Iterator<Item = (u64, &str)> {
    table.iter().filter_map(|entry| {
        let Expression::Braces(pair) = entry else { return None };
        let [Expression::Integer(value), Expression::Text(name)] = &pair[..] else { return None };
        Some((value.bits, name.as_str()))
    })
}

fn flags(mut bits: u64, separator: &str, table: &[Expression]) -> String {
    let mut names = Vec::new();
    for (mask, name) in entries(table) {
        if mask != 0 && bits & mask == mask {
            names.push(Cow::Borrowed(name));
            bits &= !mask;
        }
    }
    if bits != 0 {
        names.push(format!("{bits:#x}").into());
    }
    names.join(separator)
}

#[cfg(test)]
mod tests {
    use super::*;

    struct FakeKernel;

    impl KernelLookup for FakeKernel {
        fn function(&self, address: u64) -> Option<(Cow<'_, [u8]>, u64)> {
            (0x100..0x200).contains(&address).then(|| (b"vfs_read".into(), address - 0x100))
        }

        fn constant_string(&self, address: u64) -> Option<&[u8]> {
            (address == 0x300).then_some(b"Start")
        }
    }

    const PAIRS: &str = "n=-2 comm=ab pair=ARRAY[7f, 00, 00, 01]";

    fn print(format: &str) -> String {
        let text = format!(
            "name: demo\nID: 7\nformat:\n\
            \tfield:int n;\toffset:0;\tsize:4;\tsigned:1;\n\
            \tfield:char comm[4];\toffset:4;\tsize:4;\tsigned:0;\n\
            \tfield:u16 pair[2];\toffset:8;\tsize:4;\tsigned:0;\n\nprint fmt: {format}\n"
        );
        let printer = TracePrinter::new(Tracepoint::parse("sys", text.as_bytes(), false).unwrap());
        String::from_utf8(printer.text(b"\xfe\xff\xff\xffab\0\0\x7f\0\0\x01", &FakeKernel)).unwrap()
    }

    #[test]
    fn formats_are_evaluated_as_c() {
        for (format, expected) in [
            (
                r#""%d %u %#x %04d%%", REC->n, REC->n, (u8)REC->n, REC->n"#,
                "-2 4294967294 0xfe -002%",
            ),
            (r#""[%-4s|%4.1s|%*d]", REC->comm, REC->comm, 3, 7"#, "[ab  |   a|  7]"),
            (r#""%d %d", 1 + 2 * 3 << 1 | 1, REC->pair[1] - (REC->pair[0])"#, "15 129"),
            (r#""%s%c", REC->n < 0 ? "neg" : "pos", REC->n < 0UL ? 'y' : 'n'"#, "negn"),
            (
                r#""%s", __print_flags(13, "|", {(gfp_t)1, "A"}, {3, "B"}, {1 << 2, "C"})"#,
                "A|C|0x8",
            ),
            (r#""%s", __print_symbolic(0, {UNKNOWN, "A"}, {1, "B"})"#, "0x0"),
            (r#""%s", __print_symbolic(REC->n, {-1, "A"}, {-2, "B"}, { })"#, "B"),
            (
                r#""%pS %ps %ps %p", 0x110, 0x110, 0x10, (void *)0"#,
                "vfs_read+0x10 vfs_read 0x10 (nil)",
            ),
            (
                r#""%s %pI4 %s", 0x300, REC->pair, __print_hex(REC->pair, 2)"#,
                "Start 127.0.0.1 7f 00",
            ),
        ] {
            assert_eq!(print(format), expected, "{format}");
        }
    }

    #[test]
    fn formats_that_cannot_be_evaluated_print_name_value_pairs() {
        let repeated = |text: &str| format!(r#""%d", {}1"#, text.repeat(50_000));
        let deep = ["(", "-", "REC->n + ", "1 ? 1 : ", "{", "f(", "(int)"].map(repeated);
        let broken = [
            r#""%d", 1 / (REC->n + 2)"#,
            r#""%d", 1 << REC->n"#,
            r#""%d %d", 1"#,
            r#""%d", REC->pair[2]"#,
            r#""%d", REC->absent"#,
            r#""%s", helper(REC->n)"#,
            r#""%é"#,
        ];
        for format in deep.iter().map(String::as_str).chain(broken) {
            assert_eq!(print(format), PAIRS, "{format:.40}");
        }
    }
}
