//! Reads a method's name and lines.

use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use foldhash::HashMap;
use foldhash::quality::FixedState;

use super::layout::Layout;
use super::memory::{Process, Stream};
use crate::format::interpreted::Code;

/// For how long a method is taken to stay at its address. Its class can be unloaded. After that its
/// header is compared, in one read, until it is read anew.
const VALID_NS: u64 = 1_000_000_000;
const COMPARED_NS: u64 = 30_000_000_000;
const MAX_SYMBOL_BYTES: u64 = 2048;
const MAX_LINE_TABLE_BYTES: u64 = 16 << 10;
const HAS_LINES: u64 = 1;

/// A Java method, or a stub that HotSpot has generated.
#[derive(Debug, Default)]
pub struct Method {
    fingerprint: u64,
    name: Option<String>,
    file: Option<String>,
    /// Each line, after the index of its first bytecode.
    lines: Vec<(u32, u32)>,
    pub bytecodes: Range<u64>,
    /// A hash of the `ConstMethod`, which ends where the bytecodes start.
    header: u64,
}

/// Stands for frames that could not be read.
pub static MISSING: LazyLock<Arc<Method>> = LazyLock::new(Arc::default);
/// Stands for a frame that the interpreter is putting up or taking down.
pub static INTERPRETER: LazyLock<Arc<Method>> =
    LazyLock::new(|| Method::stub("Interpreter".into()));

impl Code for Method {
    fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    fn file(&self) -> Option<&str> {
        self.file.as_deref()
    }

    fn is_named_in_full(&self) -> bool {
        true
    }

    fn line_at(&self, index: u64) -> Option<u32> {
        self.lines.iter().filter(|it| u64::from(it.0) <= index).max_by_key(|it| it.0).map(|it| it.1)
    }
}

impl Method {
    pub fn stub(name: String) -> Arc<Self> {
        Arc::new(Self {
            fingerprint: FixedState::default().hash_one(&name),
            name: Some(name),
            ..Self::default()
        })
    }

    pub fn bytes(&self) -> usize {
        let texts = [&self.name, &self.file].into_iter().flatten().map(String::len);
        2 * size_of::<Self>() + texts.sum::<usize>() + size_of_val(&self.lines[..])
    }

    fn read(
        process: &Process,
        Layout { method: at, excess, .. }: &Layout,
        address: u64,
    ) -> Option<Self> {
        let constant = process.word(address, at.constant).filter(|&it| it < 1 << 62)?;
        let fields = process.bytes(constant, at.constant_size)?;
        let pool = fields.word(at.pool)?;
        let pool_fields = process.bytes(pool, at.pool_size)?;
        let symbol = |address: u64| {
            let length = process.word(address, at.symbol_length)? & 0xffff;
            let text = process.bytes(address + at.symbol_text, length.min(MAX_SYMBOL_BYTES))?;
            Some(String::from_utf8_lossy(&text.0).into_owned())
        };
        let in_pool = |index: u64| symbol(process.word(pool, at.pool_size + 8 * index)?);
        let signature = in_pool(fields.short(at.signature_index)?)?;
        let class = symbol(process.word(pool_fields.word(at.holder)?, at.class_name)?)?;
        let name = full_name(&class, &in_pool(fields.short(at.name_index)?)?, &signature)?;
        let package = &class[..class.rfind('/').map_or(0, |at| at + 1)];
        let file = Some(pool_fields.short(at.file_index)?).filter(|&it| it != 0).and_then(in_pool);
        let start = constant + at.constant_size;
        let bytecodes = start..start + fields.short(at.code_bytes)?;
        let end = (constant + 8 * fields.int(at.words)?).min(bytecodes.end + MAX_LINE_TABLE_BYTES);
        let table =
            (fields.short(at.flags)? & HAS_LINES != 0).then(|| process.between(bytecodes.end, end));
        let lines = lines(Stream { rest: &table.flatten().unwrap_or_default().0, excess: *excess });
        let fingerprint = FixedState::default().hash_one((&name, &file, &lines));
        let file = file.map(|file| format!("{package}{file}"));
        let header = FixedState::default().hash_one(&fields.0);
        Some(Self { fingerprint, name: Some(name), file, lines, bytecodes, header })
    }

    fn has_same_header(&self, process: &Process, layout: &Layout) -> bool {
        let Range { start, .. } = self.bytecodes;
        let header = process.between(start - layout.method.constant_size, start);
        header.is_some_and(|it| FixedState::default().hash_one(&it.0) == self.header)
    }
}

/// A byte has the steps of index and line, or is 255 before two larger ones, or 0 at the end.
fn lines(mut table: Stream) -> Vec<(u32, u32)> {
    let next = |&(index, line): &(u32, u32)| {
        let (index_step, line_step) = match table.byte()? {
            0 => return None,
            255 => (table.signed()?, table.signed()?),
            both => ((both >> 3).into(), (both & 7).into()),
        };
        Some((index.wrapping_add_signed(index_step), line.wrapping_add_signed(line_step)))
    };
    std::iter::successors(Some((0, 0)), next).skip(1).collect()
}

/// A hidden class, such as a lambda's, has its address after a slash.
fn class_name(internal: &str) -> String {
    internal.replace('/', ".").replace("+0x", "/0x")
}

/// Takes a type off the front of a signature.
fn take_type(rest: &mut &str) -> Option<String> {
    let element = rest.trim_start_matches('[');
    let brackets = "[]".repeat(rest.len() - element.len());
    let (letter, after) = element.split_at_checked(1)?;
    *rest = after;
    let name = match letter {
        "B" => "byte",
        "C" => "char",
        "D" => "double",
        "F" => "float",
        "I" => "int",
        "J" => "long",
        "S" => "short",
        "Z" => "boolean",
        "V" => "void",
        "L" => {
            let class;
            (class, *rest) = after.split_once(';')?;
            &class_name(class)
        }
        _ => return None,
    };
    Some(format!("{name}{brackets}"))
}

/// The name that HotSpot itself gives a method, such as `int java.lang.String.indexOf(int, int)`.
fn full_name(class: &str, name: &str, signature: &str) -> Option<String> {
    let (mut rest, mut parameters) = (signature.strip_prefix('(')?, Vec::new());
    while !rest.starts_with(')') {
        parameters.push(take_type(&mut rest)?);
    }
    Some(format!(
        "{} {}.{name}({})",
        take_type(&mut &rest[1..])?,
        class_name(class),
        parameters.join(", ")
    ))
}

struct Known {
    method: Arc<Method>,
    read_at: u64,
    compared_at: u64,
}

/// The methods that have been read, by their addresses.
#[derive(Default)]
pub struct Methods {
    known: HashMap<u64, Known>,
    pub bytes: usize,
}

impl Methods {
    pub fn get(&mut self, process: &Process, layout: &Layout, address: u64) -> Option<Arc<Method>> {
        let (now, mut known) = (process.now, self.known.get_mut(&address));
        if let Some(known) = &mut known {
            if now - known.compared_at < VALID_NS {
                return Some(Arc::clone(&known.method));
            } else if now - known.read_at < COMPARED_NS
                && known.method.has_same_header(process, layout)
            {
                known.compared_at = now;
                return Some(Arc::clone(&known.method));
            }
        }
        let identity = |it: &Method| (it.fingerprint, it.header, it.bytecodes.clone());
        let method = match (Method::read(process, layout, address), known.map(|it| &it.method)) {
            (Some(new), Some(old)) if identity(&new) == identity(old) => Arc::clone(old),
            (Some(new), _) => {
                self.bytes += new.bytes();
                Arc::new(new)
            }
            // The process has ended since the sample.
            (None, Some(old)) if process.word(address, 0).is_none() => Arc::clone(old),
            (None, _) => return None,
        };
        self.known
            .insert(address, Known { method: Arc::clone(&method), read_at: now, compared_at: now });
        Some(method)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_has_its_types_as_in_the_source() {
        let name = full_name("a/B$$Lambda+0x80", "run", "([[ILjava/util/Map$Entry;J)[La/C;");
        assert_eq!(name.unwrap(), "a.C[] a.B$$Lambda/0x80.run(int[][], java.util.Map$Entry, long)");
        assert_eq!(
            ["", "(I", "(Lx)V", "(é)V", "()"].map(|it| full_name("A", "f", it)),
            [const { None }; 5]
        );
    }

    #[test]
    fn lines_take_small_and_large_steps() {
        let table = [255, 1, 201, 1, 4 << 3 | 1, 255, 5, 4, 0, 9];
        assert_eq!(lines(Stream { rest: &table, excess: 1 }), [(0, 100), (4, 101), (6, 99)]);
    }
}
