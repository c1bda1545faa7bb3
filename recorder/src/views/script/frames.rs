//! Formats code addresses. The text for each address is cached, and copied for later samples.

use foldhash::HashMap;

use super::fields::Fields;
use super::line::Line;
use super::trimmed::ShownFrame;
use crate::format::record::Mode;
use crate::machine::ThreadView;
use crate::profile::cache::AddressCache;
use crate::symbols::{DsoId, Place, SourceLine, SymbolId, Symbols};
use crate::text::printable;

/// A cache that reaches this size is emptied, and its texts are rebuilt as they are needed.
const MAX_CACHED_BYTES: usize = 8 << 20;

/// One function at an address.
pub struct ResolvedFrame<'a> {
    pub place: Place,
    /// The function's name, and the address's offset into the symbol.
    pub function: Option<(&'a str, u64)>,
    pub line: Option<SourceLine>,
    pub is_inlined: bool,
}

/// A cache of printable symbol names, since demangling is slow.
#[derive(Default)]
pub struct SymbolNameCache(HashMap<SymbolId, Box<str>>);

impl SymbolNameCache {
    /// Visits the functions at a place, innermost first. There is only one unless `inlines` is set.
    pub fn describe(
        &mut self,
        symbols: &Symbols,
        place: Place,
        inlines: bool,
        lines: bool,
        mut visit: impl FnMut(ResolvedFrame),
    ) {
        let symbol = symbols.symbol_at(place);
        let offset = symbol.map_or(0, |symbol| place.offset.wrapping_sub(symbol.range().start));
        let mut scopes =
            if inlines && symbol.is_some() { symbols.scopes_at(place) } else { Vec::new() };
        let outermost = scopes.pop();
        for scope in scopes {
            let name = printable(scope.function.as_deref().unwrap_or(b"??"));
            visit(ResolvedFrame {
                place,
                function: Some((&name, offset)),
                line: scope.line,
                is_inlined: true,
            });
        }
        let name = symbol.map(|symbol| {
            &**self.0.entry(symbol).or_insert_with(|| printable(&symbols.name(symbol)).into())
        });
        let line = match outermost {
            Some(scope) => scope.line,
            None if lines => symbols.line_at(place),
            None => None,
        };
        visit(ResolvedFrame {
            place: symbols.without_era(place),
            function: name.map(|name| (name, offset)),
            line,
            is_inlined: false,
        });
    }
}

/// How an address is printed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Style {
    pub fields: Fields,
    /// Whether each function gets a line of its own, as in a stack.
    pub in_stack: bool,
    pub inlines: bool,
}

/// The texts of the addresses seen so far, in one style.
struct Cache {
    style: Style,
    texts: Line,
    /// The start and end of each address's text in `texts`.
    ranges: AddressCache<(u32, u32)>,
}

#[derive(Default)]
pub struct FrameTexts {
    pub names: SymbolNameCache,
    caches: Vec<Cache>,
}

impl FrameTexts {
    #[inline]
    pub fn write(
        &mut self,
        out: &mut Line,
        thread: &ThreadView,
        mode: Mode,
        address: u64,
        style: Style,
    ) {
        let index = match self.caches.iter().position(|cache| cache.style == style) {
            Some(index) if self.caches[index].texts.0.len() < MAX_CACHED_BYTES => index,
            full => self.start_cache(full, style),
        };
        let Cache { texts, ranges, .. } = &mut self.caches[index];
        let (start, end) = ranges.get_or_insert_with(thread.version(mode), address, || {
            let symbols = &thread.machine.symbols;
            let start = texts.0.len() as u32;
            let place = thread.locate(mode, address);
            if style.fields.intersects(Fields::SYM | Fields::SRCLINE) {
                let lines = style.fields.contains(Fields::SRCLINE);
                self.names.describe(symbols, place, style.inlines, lines, |frame| {
                    format(texts, symbols, address, &frame, style);
                });
            } else {
                format(
                    texts,
                    symbols,
                    address,
                    &ResolvedFrame { place, function: None, line: None, is_inlined: false },
                    style,
                );
            }
            (start, texts.0.len() as u32)
        });
        out.0.extend_from_slice(&texts.0[start as usize..end as usize]);
    }

    /// Writes only one of the functions at an address.
    pub fn write_one(
        &mut self,
        out: &mut Line,
        thread: &ThreadView,
        shown: ShownFrame,
        style: Style,
    ) {
        let symbols = &thread.machine.symbols;
        let place = thread.locate(shown.mode, shown.address);
        let mut texts = Vec::new();
        self.names.describe(
            symbols,
            place,
            style.inlines,
            style.fields.contains(Fields::SRCLINE),
            |frame| {
                let mut text = Line::default();
                format(&mut text, symbols, shown.address, &frame, style);
                texts.push(text.0);
            },
        );
        out.0.extend(texts.into_iter().nth_back(shown.depth).unwrap_or_default());
    }

    #[cold]
    fn start_cache(&mut self, replaced: Option<usize>, style: Style) -> usize {
        if let Some(index) = replaced {
            self.caches.remove(index);
        }
        self.caches.push(Cache { style, texts: Line::default(), ranges: AddressCache::default() });
        self.caches.len() - 1
    }
}

fn format(out: &mut Line, symbols: &Symbols, address: u64, frame: &ResolvedFrame, style: Style) {
    let has = |field| style.fields.contains(field);
    let dso = symbols.dso(frame.place.dso);
    let is_mapped = frame.place.dso != DsoId::UNKNOWN;
    out.text(if style.in_stack { "\t" } else { "" }).hex(16, address);
    if has(Fields::SYM) {
        match frame.function {
            Some((name, offset)) if has(Fields::SYMOFF) => {
                out.text(" ").text(name).text("+0x").hex(0, offset)
            }
            Some((name, _)) => out.text(" ").text(name),
            None => out.text(" [unknown]"),
        };
    }
    if has(Fields::DSO) && !frame.is_inlined {
        out.text(" (").text(&printable(&dso.description.path));
        if has(Fields::DSOFF) && is_mapped {
            out.text("+0x").hex(0, frame.place.offset);
        }
        out.text(")");
    }
    if has(Fields::SRCLINE) && is_mapped {
        match &frame.line {
            Some(line) => out.text("\n  ").text(&printable(line.short().as_bytes())),
            None => out
                .text("\n  ")
                .text(&printable(&dso.short_name))
                .text("[")
                .hex(0, frame.place.offset)
                .text("]"),
        };
    }
    if frame.is_inlined {
        out.text(" (inlined)");
    }
    if style.in_stack {
        out.text("\n");
    }
}
