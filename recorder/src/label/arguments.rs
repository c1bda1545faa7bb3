//! Where `arg0` and the rest are: at a function's entry, at a USDT probe, or in a tracepoint's record.

use anyhow::{Context, Result, bail, ensure};
use recorder_common::kernel::Architecture;
use recorder_common::labels::path::{Path, Recipe, start};

use super::compile::{Operand, Scope, compile};
use super::syntax::{Expression, Form};
use crate::format::tracing::{Storage, TraceField, Tracepoint};
use crate::quantity;
use crate::symbols::types::{Type, Types};
use crate::symbols::variables::Variables;
use crate::text::counted;

/// x86-64's registers in the order of `pt_regs`, by the part of their names that all sizes share.
const X86_64_REGISTERS: [&str; 20] = [
    "15", "14", "13", "12", "bp", "b", "11", "10", "9", "8", "a", "c", "d", "si", "di", "", "ip",
    "", "", "sp",
];

/// A place with arguments.
pub enum Arguments<'a> {
    /// The entry of the function at `address`.
    Function {
        variables: &'a Variables,
        address: u64,
    },
    /// A USDT probe at `address`. `list` has each argument as `SIZE@OPERAND`.
    Marker {
        variables: &'a Variables,
        address: u64,
        list: &'a str,
    },
    Tracepoint(&'a Tracepoint),
}

fn too_few(count: usize, what: &str) -> String {
    format!("{what} has {}, which count from arg0", counted(count as u64, "argument", "arguments"))
}

/// The index in `pt_regs` of a register, by any of its names.
fn register_index(architecture: Architecture, name: &str) -> Option<u8> {
    if architecture == Architecture::Aarch64 {
        let number = || name.strip_prefix(['x', 'w'])?.parse().ok().filter(|&it| it < 31);
        return if name == "sp" { Some(31) } else { number() };
    }
    let name = name.trim_start_matches('%');
    let stem = name.strip_prefix(['r', 'e']).unwrap_or(name);
    let is_numbered = stem.starts_with(|c: char| c.is_ascii_digit());
    let stem = stem.trim_end_matches(if is_numbered { &['d', 'w', 'b'][..] } else { &['x', 'l'] });
    X86_64_REGISTERS.iter().position(|it| *it == stem && !stem.is_empty()).map(|it| it as u8)
}

fn in_register(register: u8) -> Path {
    Path { start: start::REGISTER, register, ..Path::default() }
}

fn of_function(variables: &Variables, address: u64, number: usize) -> Result<Operand> {
    let is_go = variables.binary.is_go();
    let architecture = variables.binary.architecture().context("its architecture is not known")?;
    let names = match (architecture, is_go) {
        (Architecture::X86_64, false) => "rdi rsi rdx rcx r8 r9",
        (Architecture::X86_64, true) => "rax rbx rcx rdi rsi r8 r9 r10 r11",
        (Architecture::Aarch64, _) => "x0 x1 x2 x3 x4 x5 x6 x7",
    };
    let register = names.split(' ').nth(number).and_then(|name| register_index(architecture, name));
    let register = register.with_context(|| {
        format!(
            "only the first {} arguments are in registers; use one of those",
            names.split(' ').count()
        )
    })?;
    let kind = variables.types().and_then(|types| types.of_arguments(address).get(number).copied());
    Ok(Operand::value(in_register(register), kind.unwrap_or(Type::WORD)))
}

fn signed_number(text: &str) -> Option<u64> {
    match text.strip_prefix('-') {
        Some(digits) => quantity::integer(digits).map(u64::wrapping_neg),
        None => quantity::integer(text),
    }
}

/// Parses a USDT probe's operand, in the syntax of the architecture's assembler. `distance_to` gives a
/// symbol's address less the probe's.
pub(super) fn parse_operand(
    architecture: Architecture,
    text: &str,
    distance_to: impl Fn(&str) -> Option<u64>,
) -> Option<Operand> {
    let (size, operand) = text.split_once('@').unwrap_or(("8", text));
    let kind = match size.trim_start_matches('-').parse() {
        Ok(bytes @ (1 | 2 | 4 | 8)) => Type::Integer { bytes, is_signed: size.starts_with('-') },
        _ => return None,
    };
    let register = |name: &str| register_index(architecture, name.trim());
    if let Some(addend) = signed_number(operand.trim_start_matches(['$', '#'])) {
        return Some(Operand::value(Path { addend, ..Path::default() }, kind));
    } else if let Some(register) = register(operand) {
        return Some(Operand::value(in_register(register), kind));
    }
    let (displacement, inside) = operand.strip_suffix([')', ']'])?.split_once(['(', '['])?;
    let mut parts = inside.split(',').map(|part| part.trim().trim_start_matches('#'));
    let mut path = in_register(register(parts.next()?)?);
    if let Some(second) = parts.next() {
        match signed_number(second) {
            Some(offset) => path.addend = offset,
            None => {
                path.index_register = register(second)?;
                path.scale = parts.next().map_or(Some(1), |scale| scale.parse().ok())?;
            }
        }
    }
    for term in displacement.split('+').filter(|term| !term.is_empty()) {
        let of_symbol = || distance_to(term).filter(|_| inside == "%rip");
        path.addend = path.addend.wrapping_add(signed_number(term).or_else(of_symbol)?);
    }
    Some(Operand::place(path, kind))
}

fn of_marker(variables: &Variables, address: u64, list: &str, number: usize) -> Result<Operand> {
    // On aarch64 an operand can have a space after its comma.
    let list = list.replace(", ", ",");
    let all = Vec::from_iter(list.split_whitespace());
    let text = all.get(number).with_context(|| too_few(all.len(), "the probe"))?;
    let distance_to = |name: &str| Some(variables.find(name).ok()??.address.wrapping_sub(address));
    let architecture = variables.binary.architecture().context("its architecture is not known")?;
    parse_operand(architecture, text, distance_to)
        .with_context(|| format!("arg{number} is at `{text}`, which cannot be read; use another"))
}

fn field_of(tracepoint: &Tracepoint, number: usize) -> Result<&TraceField> {
    let field = tracepoint.arguments().nth(number);
    let field = field.with_context(|| too_few(tracepoint.arguments().count(), "the tracepoint"))?;
    ensure!(
        field.is_number() || field.is_text(),
        "arg{number} is `{}`, which is neither a number nor text; use another",
        field.name
    );
    Ok(field)
}

fn of_tracepoint(tracepoint: &Tracepoint, number: usize) -> Result<Operand> {
    let field = field_of(tracepoint, number)?;
    let (offset, bytes) = (field.offset as u64, field.size as u64);
    let inline = Path { start: start::RECORD, addend: offset, ..Path::default() };
    let text = Type::bytes_of;
    Ok(match field.storage {
        Storage::Inline if field.is_text() => Operand::place(inline, text(Some(bytes))),
        Storage::Inline if field.is_pointer() => Operand::place(inline, Type::Pointer(None)),
        Storage::Inline => Operand::place(inline, Type::Integer { bytes, is_signed: field.signed }),
        Storage::Located => Operand::place(
            Path { start: start::RECORD_DATA, slot: offset, ..Path::default() },
            text(None),
        ),
        Storage::Relative => bail!("arg{number} is a __rel_loc, which cannot be read; use another"),
    })
}

/// The field that a label is, for a tracepoint that is an event. Its samples have the fields, but no
/// eBPF program runs that could read more.
pub fn recorded_field<'a>(
    form: &Form,
    tracepoint: &'a Tracepoint,
) -> Result<Option<&'a TraceField>> {
    Ok(match form {
        Form::Number { value: Expression::Argument(number), .. } => {
            Some(field_of(tracepoint, *number)?).filter(|field| field.is_number())
        }
        Form::Text { address: Expression::Argument(number), length: None, .. } => {
            Some(field_of(tracepoint, *number)?).filter(|field| field.is_text())
        }
        _ => None,
    })
}

impl Scope for Arguments<'_> {
    fn root(&self, root: &Expression) -> Result<Option<Operand>> {
        let &Expression::Argument(number) = root else { return Ok(None) };
        match *self {
            Self::Function { variables, address } => of_function(variables, address, number),
            Self::Marker { variables, address, list } => {
                of_marker(variables, address, list, number)
            }
            Self::Tracepoint(tracepoint) => of_tracepoint(tracepoint, number),
        }
        .map(Some)
    }

    fn types(&self) -> Option<&Types> {
        match self {
            Self::Function { variables, .. } | Self::Marker { variables, .. } => variables.types(),
            Self::Tracepoint(_) => None,
        }
    }
}

impl Arguments<'_> {
    pub fn compile(&self, form: &Form) -> Result<Recipe> {
        compile(form, self)?.context("it starts from no argument")
    }
}
