//! Turns addresses into frames. A frame is a function, inlined or not, and is interned so that
//! stacks are small.

use std::borrow::Cow;

use foldhash::HashMap;
use recorder_common::waits::State;

use super::cache::AddressCache;
use super::intern::{Interner, SliceInterner};
use super::trim::{self, ALL_HIDDEN, Code, Traits, Trim};
use crate::format::attr::Attr;
use crate::format::event_kind::SampleRole;
use crate::format::record::Mode;
use crate::format::sample::Sample;
use crate::machine::ThreadView;
use crate::symbols::{DsoId, Origin, Place, SymbolId, Symbols};
use crate::text::{bracketed, nameless_function, printable};

pub type FrameId = u32;

/// A string in [`Frames::text`].
pub type TextId = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Function {
    Symbol(SymbolId),
    Inlined {
        name: TextId,
        into: SymbolId,
    },
    /// No symbol covers this offset.
    Unknown(u64),
    /// A function without a symbol, which starts at this offset according to the unwind tables.
    Nameless(u64),
    /// Not code, but a label: how a thread waited, who woke it, or [`UNDECIDED`].
    Label(TextId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Frame {
    pub dso: DsoId,
    pub mode: Mode,
    pub function: Function,
    /// `file.c:12`, or the best stand-in for it. Only with [`Detail::lines`].
    pub line: Option<TextId>,
    /// Only with [`Detail::addresses`].
    pub offset: Option<u64>,
    /// Whether the frame belongs to a waker's stack, which is shown beyond the leaf of the wait that it ended.
    pub is_waker: bool,
}

/// When stacks show inlined functions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Inlines {
    #[default]
    Never,
    /// Only for samples with stack dumps, which is perf's default.
    InDumps,
    Always,
}

impl Inlines {
    pub fn applies_to(self, attr: &Attr) -> bool {
        self == Self::Always || self == Self::InDumps && attr.has_dumps()
    }
}

/// How finely places are told apart. `inlines` and `lines` require reading DWARF.
#[derive(Clone, Copy, Debug, Default)]
pub struct Detail {
    pub inlines: Inlines,
    pub lines: bool,
    pub addresses: bool,
    /// Whether interpreted frames keep their addresses even without `addresses`, since those
    /// addresses stand for source lines.
    pub interpreted_addresses: bool,
    pub nameless: Nameless,
    /// Whether the stack of an undecided sample gets the root frame [`UNDECIDED`].
    pub marks_undecided: bool,
}

/// How code that has no symbol is told apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Nameless {
    /// By offset.
    #[default]
    ByOffset,
    /// By function, where the unwind tables give its bounds. The rest of a DSO is one function.
    Grouped,
    /// The same, but the rest goes by offset.
    GroupedOrByOffset,
    /// All of a DSO is one function.
    Merged,
}

/// The frames at one place, as a range of [`Tables::expansions`].
#[derive(Clone, Copy)]
struct Expansion {
    start: u32,
    len: u32,
}

#[derive(Default)]
struct Tables {
    frames: Interner<Frame>,
    texts: SliceInterner<u8>,
    by_place: HashMap<(Place, Mode), Expansion>,
    expansions: Vec<FrameId>,
    /// The first symbol of each name in JIT code. A function that is compiled again keeps counting
    /// as that symbol.
    compiled: HashMap<(DsoId, TextId), SymbolId>,
}

impl Frame {
    pub fn is_nameless(&self) -> bool {
        matches!(self.function, Function::Unknown(_) | Function::Nameless(_))
    }

    /// Whether the frame is in JIT-compiled or interpreted code.
    pub fn is_jit_or_interpreted(&self, symbols: &Symbols) -> bool {
        matches!(symbols.dso(self.dso).description.origin, Origin::Jit(_) | Origin::Interpreted(_))
    }

    pub fn is_label(&self) -> bool {
        matches!(self.function, Function::Label(_))
    }
}

/// The root frame of the samples that were kept without being known to match the filter.
pub const UNDECIDED: &str = "[undecided]";
/// The suffix for the names of a waker's functions.
pub const WAKER_MARK: &str = " (waker)";

#[derive(Default)]
pub struct Frames {
    pub detail: Detail,
    pub trim: Trim,
    /// For each frame that a trim has seen.
    traits: Vec<Traits>,
    /// Whether some of those are a script's.
    has_scripts: bool,
    tables: Tables,
    by_address: AddressCache<Expansion>,
    /// The waker's stack for the next wait, leaf first.
    pub(super) waker: Vec<FrameId>,
}

impl Frames {
    pub fn new(detail: Detail, trim: Trim) -> Self {
        Self { detail, trim, ..Self::default() }
    }

    #[inline]
    pub fn get(&self, id: FrameId) -> &Frame {
        self.tables.frames.get(id)
    }

    /// All frames, in the order of their ids.
    pub fn all(&self) -> &[Frame] {
        self.tables.frames.values()
    }

    pub fn text(&self, id: TextId) -> &[u8] {
        self.tables.texts.get(id)
    }

    /// The frames at an address, innermost first. The last is the function that the symbol names.
    #[inline(always)]
    pub fn at_address(&mut self, thread: &ThreadView, mode: Mode, address: u64) -> &[FrameId] {
        self.look_up(thread, mode, address, false)
    }

    /// Like [`Self::at_address`]. With `is_call`, the address is a return address, and the frames
    /// are those of the call before it.
    #[inline(always)]
    fn look_up(
        &mut self,
        thread: &ThreadView,
        mode: Mode,
        address: u64,
        is_call: bool,
    ) -> &[FrameId] {
        let Self { detail, tables, by_address, .. } = self;
        let key = address.wrapping_sub(is_call.into());
        let found = by_address.get_or_insert_with(thread.version(mode), key, || {
            let address = if is_call { thread.call_site(address) } else { address };
            tables.expand(&thread.machine.symbols, thread.locate(mode, address), mode, *detail)
        });
        &tables.expansions[found.start as usize..][..found.len as usize]
    }

    fn label_frame(&mut self, text: &[u8], is_waker: bool) -> FrameId {
        let function = Function::Label(self.tables.texts.intern(text));
        let dso = DsoId::UNKNOWN;
        let mode = Mode::User;
        self.tables.frames.intern(Frame { dso, mode, function, line: None, offset: None, is_waker })
    }

    /// The frame that stands for a sample's first label, below its stack.
    pub fn root_frame(&mut self, name: &str) -> FrameId {
        self.label_frame(name.as_bytes(), false)
    }

    /// Saves a waker's stack, which [`Self::push_stack`] puts beyond the leaf of the next wait.
    pub fn note_waker(&mut self, thread: &ThreadView, waker: &Sample) {
        let mut stack = Vec::new();
        self.push_stack(thread, waker, &mut stack);
        for id in &mut stack {
            *id = self.tables.frames.intern(Frame { is_waker: true, ..*self.get(*id) });
        }
        let who =
            if waker.is_interrupt() { b"an interrupt" } else { thread.machine.comm(thread.comm) };
        stack.push(self.label_frame(&[b"[woken by ", who, b"]"].concat(), true));
        self.waker = stack;
    }

    #[cold]
    fn push_state_and_waker(&mut self, state: State, stack: &mut Vec<FrameId>) {
        stack.append(&mut self.waker);
        stack.push(self.label_frame(format!("[{}]", state.name()).as_bytes(), false));
    }

    /// Appends the sample's frames, leaf first: its call chain, or its sampled address if it has no
    /// chain. For a wait, its waker's frames and a label with its state come first.
    ///
    /// Returns whether the stack was trimmed to begin at `--root`.
    #[inline]
    pub fn push_stack(
        &mut self,
        thread: &ThreadView,
        sample: &Sample,
        stack: &mut Vec<FrameId>,
    ) -> bool {
        if let Some(state) = sample.off_cpu_state() {
            self.push_state_and_waker(state, stack);
        }
        let before = stack.len();
        let wants_call_sites = (self.detail.inlines == Inlines::Always || self.detail.addresses)
            && sample.attr.user_stack().is_walked();
        let mut is_past_user_leaf = false;
        for (mode, address) in sample.frames() {
            let is_walked_frame = wants_call_sites && mode == Mode::User;
            let is_call = is_walked_frame && is_past_user_leaf;
            is_past_user_leaf |= is_walked_frame;
            match self.look_up(thread, mode, address, is_call) {
                &[only] => stack.push(only),
                several => stack.extend_from_slice(several),
            }
        }
        if stack.len() == before {
            stack.extend_from_slice(self.at_address(thread, sample.mode(), sample.ip));
        }
        let is_rooted = self.trim_stack(&thread.machine.symbols, sample, stack, before, |id| id);
        if stack.len() == before {
            stack.push(self.label_frame(ALL_HIDDEN.as_bytes(), false));
        }
        if self.is_marked(sample) {
            stack.push(self.label_frame(UNDECIDED.as_bytes(), false));
        }
        is_rooted
    }

    /// See [`Trim::apply`]. `id` gives an entry's frame. A waker's stack has no root.
    #[inline]
    pub fn trim_stack<T: Copy>(
        &mut self,
        symbols: &Symbols,
        sample: &Sample,
        stack: &mut Vec<T>,
        start: usize,
        id: impl Fn(T) -> FrameId,
    ) -> bool {
        if self.trim.is_active() && self.traits.len() < self.all().len() {
            self.add_traits(symbols);
        }
        let has_root = sample.attr.role() != SampleRole::Cause;
        (self.has_scripts || self.trim.has_names())
            && self.trim.apply(stack, start, has_root, |it| self.traits[id(it) as usize])
    }

    #[cold]
    fn add_traits(&mut self, symbols: &Symbols) {
        while let Some(frame) = self.all().get(self.traits.len()) {
            let traits = self.traits_under(&self.trim, symbols, frame);
            self.has_scripts |= matches!(traits.code, Code::Interpreted | Code::Compiled);
            self.traits.push(traits);
        }
    }

    fn traits_under(&self, trim: &Trim, symbols: &Symbols, frame: &Frame) -> Traits {
        let (symbol, inlined) = match frame.function {
            Function::Symbol(symbol) => (Some(symbol), None),
            Function::Inlined { name, .. } => (None, Some(self.text(name))),
            _ => (None, None),
        };
        let function = trim::Function { dso: frame.dso, symbol, inlined };
        trim.traits(symbols, &function, || self.label(symbols, frame).into())
    }

    /// A warning for each pattern of `--hide` that matches no frame.
    pub fn trim_warnings(&self, symbols: &Symbols) -> impl Iterator<Item = String> {
        let hidden = || self.all().iter().zip(&self.traits).filter(|it| it.1.is_hidden);
        let unmatched = self.trim.hidden.iter().filter(move |&pattern| {
            let alone = Trim { hidden: vec![pattern.clone()], ..Trim::default() };
            !hidden().any(|(frame, _)| self.traits_under(&alone, symbols, frame).is_hidden)
        });
        unmatched.map(|(text, _)| {
            format!(
                "`{}` hides no function; a pattern must match a whole name, as 'tokio::*' does",
                printable(text.as_bytes())
            )
        })
    }

    /// Whether the trim may have left out some of a runtime's frames.
    pub fn has_hidden_runtime(&self) -> bool {
        let is_runtime = |it: &Traits| matches!(it.code, Code::Runtime | Code::Generated);
        self.trim.hides_runtime && self.has_scripts && self.traits.iter().any(is_runtime)
    }

    /// The frame that a sample counts for, once its `stack` is trimmed. `leaf` is the one before.
    pub fn leaf_after_trim(&self, leaf: FrameId, stack: &[FrameId], is_rooted: bool) -> FrameId {
        let is_hidden = self.traits.get(leaf as usize).is_some_and(|it| it.is_hidden);
        if !(is_hidden || is_rooted) || stack.contains(&leaf) {
            return leaf;
        }
        // A wait counts for where it left user space, and has the kernel's frames above that.
        let mode = self.get(leaf).mode;
        let own = || stack.iter().copied().filter(|&id| !self.get(id).is_waker);
        let code = || own().filter(|&id| !self.get(id).is_label());
        // An inlined function has no time of its own, unless it is all that is left.
        let is_called = |&id: &FrameId| !matches!(self.get(id).function, Function::Inlined { .. });
        let in_same_mode = || code().filter(|&id| self.get(id).mode == mode);

        (in_same_mode().find(is_called).or_else(|| in_same_mode().next_back()))
            .or_else(|| code().find(is_called))
            .or_else(|| code().next())
            .or_else(|| own().find(|&id| self.is_placeholder(self.get(id))))
            .unwrap_or(leaf)
    }

    /// Whether the frame is [`ALL_HIDDEN`].
    pub fn is_placeholder(&self, frame: &Frame) -> bool {
        matches!(frame.function, Function::Label(text) if self.text(text) == ALL_HIDDEN.as_bytes())
    }

    /// Whether the sample's stack gets the frame [`UNDECIDED`], even if it has no call chain.
    #[inline]
    pub fn is_marked(&self, sample: &Sample) -> bool {
        sample.marks.undecided.is_some() && self.detail.marks_undecided
    }

    /// The frame's name for display. Without a symbol, that is its DSO's name in brackets, as in
    /// flame graphs.
    pub fn label<'a>(&'a self, symbols: &'a Symbols, frame: &Frame) -> Cow<'a, [u8]> {
        let binary = &symbols.dso(frame.dso).short_name;
        let name = match frame.function {
            Function::Nameless(start) => nameless_function(binary, start).into(),
            function => self.name(symbols, function).unwrap_or_else(|| bracketed(binary)),
        };
        if frame.is_waker && !frame.is_label() {
            [&name, WAKER_MARK.as_bytes()].concat().into()
        } else {
            name
        }
    }

    /// The frame that a sample at `place` counts for.
    pub fn leaf(&mut self, symbols: &Symbols, place: Place, mode: Mode) -> FrameId {
        let frame = self.tables.outermost(symbols, place, mode, self.detail);
        self.tables.frames.intern(frame)
    }

    /// The function's name, or `None` if it is unknown.
    pub fn name<'a>(&'a self, symbols: &'a Symbols, function: Function) -> Option<Cow<'a, [u8]>> {
        match function {
            Function::Symbol(symbol) => Some(symbols.name(symbol)),
            Function::Inlined { name, .. } | Function::Label(name) => Some(self.text(name).into()),
            Function::Unknown(_) | Function::Nameless(_) => None,
        }
    }
}

impl Tables {
    /// The frame of the function whose symbol covers `place`, without any inlined functions.
    fn outermost(&mut self, symbols: &Symbols, place: Place, mode: Mode, detail: Detail) -> Frame {
        let symbol = symbols.symbol_at(place);
        let unknown = || match detail.nameless {
            Nameless::Grouped | Nameless::GroupedOrByOffset
                if let Some(range) = symbols.nameless_function_at(place) =>
            {
                Function::Nameless(range.start)
            }
            Nameless::ByOffset | Nameless::GroupedOrByOffset => Function::Unknown(place.offset),
            _ => Function::Unknown(0),
        };
        let line = detail.lines.then(|| self.texts.intern(&source_line(symbols, place, symbol)));
        let origin = symbols.dso(place.dso).description.origin;
        let has_address = detail.addresses
            || detail.interpreted_addresses && matches!(origin, Origin::Interpreted(_));
        let symbol = symbol.map(|symbol| match origin {
            Origin::Jit(_) => {
                let name = self.texts.intern(symbols.raw_name(symbol));
                *self.compiled.entry((place.dso, name)).or_insert(symbol)
            }
            _ => symbol,
        });
        Frame {
            dso: place.dso,
            mode,
            function: symbol.map_or_else(unknown, Function::Symbol),
            offset: has_address.then_some(place.offset),
            line,
            is_waker: false,
        }
    }

    /// Interns the frames at `place`: any inlined functions, innermost first, then the outermost.
    #[cold]
    fn expand(&mut self, symbols: &Symbols, place: Place, mode: Mode, detail: Detail) -> Expansion {
        if let Some(&known) = self.by_place.get(&(place, mode)) {
            return known;
        }
        let start = self.expansions.len() as u32;
        let mut outermost = self.outermost(symbols, place, mode, detail);
        if let (Inlines::Always, Function::Symbol(into)) = (detail.inlines, outermost.function) {
            let scopes = symbols.scopes_at(place);
            for (depth, scope) in scopes.iter().enumerate() {
                let line = match &scope.line {
                    Some(line) if detail.lines => Some(self.texts.intern(line.short().as_bytes())),
                    _ => None,
                };
                outermost.line = line.or(outermost.line);
                if depth + 1 < scopes.len() {
                    let name = scope.function.as_deref().unwrap_or(b"??");
                    let function = Function::Inlined { name: self.texts.intern(name), into };
                    self.expansions.push(self.frames.intern(Frame { function, ..outermost }));
                }
            }
        }
        self.expansions.push(self.frames.intern(outermost));
        let expansion = Expansion { start, len: self.expansions.len() as u32 - start };
        self.by_place.insert((place, mode), expansion);
        expansion
    }
}

/// `file.c:12`, or without DWARF what perf prints: `function+12` or `library[1a2b]`.
fn source_line(symbols: &Symbols, place: Place, symbol: Option<SymbolId>) -> Vec<u8> {
    match (symbols.line_at(place), symbol) {
        (Some(line), _) => line.short().into(),
        (None, Some(symbol)) => [
            &symbols.name(symbol),
            format!("+{}", place.offset.wrapping_sub(symbol.range().start)).as_bytes(),
        ]
        .concat(),
        (None, None) if place.dso == DsoId::UNKNOWN => b"??:0".into(),
        (None, None) => {
            [&symbols.dso(place.dso).short_name, format!("[{:x}]", place.offset).as_bytes()]
                .concat()
        }
    }
}
