//! Symbolizes the places of one binary, and tracks what has been embedded of it and what is still
//! to be written.

use std::hash::BuildHasher;
use std::ops::Range;

use bytes::BytesMut;
use foldhash::{HashMap, HashSet};

use super::archive::{Archive, Archiver};
use super::{EmbedLevel, Input};
use crate::format::names::{Items, Property};
use crate::symbols::jit::{Era, era_of};
use crate::symbols::unwind::is_entry;
use crate::symbols::{DsoId, Origin, Place, SymbolId, Symbols, Unreadable};

/// The set of seen places is cleared at this size. That only causes repeated lookups.
const MAX_PLACES: usize = 1 << 17;
/// The most places that are remembered because they may get a name later, or a different name.
/// Further places get no late name.
const MAX_WAITING: usize = 1 << 18;
/// An unreadable binary is retried with exponential backoff, but at least once in this many calls
/// of [`BinarySymbolizer::upkeep`].
const MAX_RETRY_TICKS: u32 = 64;

/// How an address appears in a sample, which determines what a reader will need to know about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AddressRole {
    /// The sample's instruction pointer.
    Sampled,
    /// A frame in the kernel, or in a user stack that was not walked by frame pointers.
    Frame,
    /// The first user frame of a walk by frame pointers.
    WalkedLeaf,
    /// Any later user frame of such a walk: a return address.
    Return,
}

impl AddressRole {
    pub const ALL: [Self; 4] = [Self::Sampled, Self::Frame, Self::WalkedLeaf, Self::Return];
}

/// A hash that identifies a piece of JIT code: a range of a function that no later function has
/// covered.
type Fingerprint = u64;

pub struct BinarySymbolizer {
    dso: DsoId,
    /// The encoded subject, by which notes refer to this binary.
    subject: Vec<u8>,
    is_jit: bool,
    depth: EmbedLevel,
    input: Input,
    /// The offsets that have been seen, each with its role.
    places: HashSet<(u64, AddressRole)>,
    /// The start offset of each embedded function, and whether the function has a symbol.
    functions: HashSet<(u64, bool)>,
    /// Whether the binary has been read, and so [`Self::add_binary`] has run.
    was_read: bool,
    archive: Option<Box<Archive>>,
    /// The items that are yet to be written, and will precede their samples.
    items: Items,
    /// The items that are yet to be written, and will be marked as late.
    late_items: Items,
    /// The places that were sampled while the binary could not be read.
    waiting: Vec<(u64, AddressRole)>,
    /// How many calls of [`Self::upkeep`] have found places in `waiting`.
    retry_ticks: u32,
    /// For each sampled address of JIT code, the latest era that is embedded, and the piece that is
    /// embedded for that era. A new era begins when other code takes over the address.
    jit_addresses: HashMap<u64, (Era, Option<Fingerprint>)>,
    /// For each start offset, the latest piece of JIT code that was embedded.
    jit_pieces: HashMap<u64, Fingerprint>,
    /// Whether the JIT compiler has described more code since the last [`Self::upkeep`].
    pub has_new_jit_names: bool,
    /// Whether lookups may have made pages of the binary resident since they were last released.
    has_pages_in_use: bool,
}

impl BinarySymbolizer {
    /// Returns `None` for a DSO that needs no embedded names.
    pub fn new(symbols: &Symbols, dso: DsoId, depth: EmbedLevel, input: Input) -> Option<Self> {
        let description = &symbols.dso(dso).description;
        Some(Self {
            dso,
            subject: description.subject()?.encode(),
            is_jit: matches!(description.origin, Origin::Jit(_)),
            depth,
            input,
            places: HashSet::default(),
            functions: HashSet::default(),
            was_read: false,
            archive: None,
            items: Items::default(),
            late_items: Items::default(),
            waiting: Vec::new(),
            retry_ticks: 0,
            jit_addresses: HashMap::default(),
            jit_pieces: HashMap::default(),
            has_new_jit_names: false,
            has_pages_in_use: false,
        })
    }

    pub fn is_new(&mut self, offset: u64, role: AddressRole) -> bool {
        if self.places.len() == MAX_PLACES {
            self.places.clear();
        }
        self.places.insert((offset, role))
    }

    pub fn may_have_late_names(&self) -> bool {
        !self.waiting.is_empty() || !self.jit_addresses.is_empty() || !self.late_items.is_empty()
    }

    /// Adds the items for a new place. With `may_wait`, the place is remembered if it may get a
    /// name later, or a different name.
    pub fn symbolize(
        &mut self,
        symbols: &Symbols,
        (address, offset): (u64, u64),
        role: AddressRole,
        may_wait: bool,
        archiver: &mut Archiver,
    ) {
        if self.is_jit && may_wait {
            // An earlier era of the address may have been sampled, and still be waiting for its name.
            let (era, known) = (era_of(offset, address), self.jit_addresses.get(&address).copied());
            let from = match self.input {
                Input::All => known.filter(|it| it.0 < era).unwrap_or((era, None)),
                Input::Prefiltered => known.unwrap_or((0, None)),
            };
            let written = self.add_jit_history(symbols, address, from);
            if self.jit_addresses.len() < MAX_WAITING {
                self.jit_addresses.insert(address, written);
            }
        } else if self.is_jit {
            if let Some((piece, fact, fingerprint)) =
                jit_piece_at(symbols, Place { dso: self.dso, offset })
                && self.is_new_piece(&piece, fingerprint)
            {
                self.items.add(piece, &fact);
            }
        } else if self.add_place(symbols, offset, role, archiver).is_err() {
            archiver.note_missing(symbols, self.dso);
            if may_wait && self.waiting.len() < MAX_WAITING {
                self.waiting.push((offset, role));
            }
        }
    }

    /// Embeds each piece of JIT code that has been at `address` since `written`, and returns the
    /// latest. A piece can replace an earlier piece, so all are written as late items: a reader
    /// then gets them in order.
    fn add_jit_history(
        &mut self,
        symbols: &Symbols,
        address: u64,
        mut written: (Era, Option<Fingerprint>),
    ) -> (Era, Option<Fingerprint>) {
        for (era, place) in symbols.places_by_era(self.dso, address, written.0) {
            let Some((piece, fact, fingerprint)) = jit_piece_at(symbols, place) else { continue };
            let found = (era, Some(fingerprint));
            if written == found {
                continue;
            }
            written = found;
            if self.is_new_piece(&piece, fingerprint) {
                self.late_items.add(piece, &fact);
            }
        }
        written
    }

    fn is_new_piece(&mut self, piece: &Range<u64>, fingerprint: Fingerprint) -> bool {
        if self.jit_pieces.len() == MAX_WAITING {
            self.jit_pieces.clear();
        }
        self.jit_pieces.insert(piece.start, fingerprint) != Some(fingerprint)
    }

    /// Adds all that a reader needs for a place in a binary other than JIT code.
    fn add_place(
        &mut self,
        symbols: &Symbols,
        offset: u64,
        role: AddressRole,
        archiver: &mut Archiver,
    ) -> Result<(), Unreadable> {
        let mut place = Place { dso: self.dso, offset };
        self.has_pages_in_use = true;
        let symbol = self.add_function(symbols, place)?;
        if !self.was_read {
            self.was_read = true;
            self.add_binary(symbols, archiver);
        }
        let sampled = if role == AddressRole::Sampled { symbol } else { None };
        self.add_to_archive(symbols, place, sampled, archiver);
        let is_call = role == AddressRole::Return && symbols.follows_call(place) == Some(true);
        if is_call {
            place.offset = offset.wrapping_sub(1);
            self.add_function(symbols, place)?;
            self.add_to_archive(symbols, place, None, archiver);
        } else if role == AddressRole::Return {
            self.items.add(one_byte(offset), &Property::AfterNoCall);
        }
        if matches!(role, AddressRole::WalkedLeaf | AddressRole::Return)
            && is_entry(symbols, place, !is_call)
        {
            self.items.add(one_byte(place.offset), &Property::EntryPoint);
        }
        Ok(())
    }

    /// Adds the items that are about the binary as a whole.
    fn add_binary(&mut self, symbols: &Symbols, archiver: &mut Archiver) {
        if symbols.has_had_debug_info(self.dso) {
            self.items.add(0..0, &Property::DebugInfo);
        }
        if symbols.is_archived(self.dso)
            || self.depth == EmbedLevel::Archive && symbols.has_files(self.dso)
        {
            self.items.add(0..0, &Property::Archived);
            self.archive = Some(Box::default());
        } else {
            archiver.note_missing(symbols, self.dso);
        }
    }

    /// Embeds the symbols that cover a place, or the fact that there are none. Returns the symbol
    /// that is shown for the place.
    fn add_function(
        &mut self,
        symbols: &Symbols,
        place: Place,
    ) -> Result<Option<SymbolId>, Unreadable> {
        let found = symbols.symbols_at(place)?;
        let is_new = |symbol: &SymbolId| !self.functions.contains(&(symbol.range().start, true));
        let new = Vec::from_iter(found.iter().copied().filter(is_new));
        if !new.is_empty() || found.is_empty() {
            symbols.check_valid_for_all_samples(place)?;
        }
        for symbol in new {
            self.functions.insert((symbol.range().start, true));
            self.items.add(symbol.range(), &Property::Symbol { name: symbols.raw_name(symbol) });
        }
        if found.is_empty() {
            match symbols.nameless_function_at(place) {
                Some(range) if self.functions.insert((range.start, false)) => {
                    self.items.add(range, &Property::NamelessFunction);
                }
                Some(_) => {}
                None => self.items.add(one_byte(place.offset), &Property::Nameless),
            }
        }
        Ok(found.into_iter().find(|symbol| symbol.range().contains(&place.offset)))
    }

    /// If the binary is archived, embeds the place's line and inlined functions. For a `sampled`
    /// function, also embeds its code and the symbols that it jumps to.
    fn add_to_archive(
        &mut self,
        symbols: &Symbols,
        place: Place,
        sampled: Option<SymbolId>,
        archiver: &mut Archiver,
    ) {
        let Some(archive) = &mut self.archive else { return };
        archive.add_place(symbols, place, &mut self.items);
        let Some(function) = sampled else { return };
        for offset in archive.add_code(symbols, function, archiver, &mut self.items) {
            let target = Place { offset, ..place };
            if symbols.symbol_at(target).is_some() {
                // The error can be ignored, since the binary was just read.
                let _ = self.add_function(symbols, target);
            }
        }
    }

    /// Looks for late names, and releases the binary's pages. Returns whether there are late items
    /// to write.
    pub fn upkeep(&mut self, symbols: &Symbols, is_last: bool, archiver: &mut Archiver) -> bool {
        if self.has_new_jit_names {
            self.has_new_jit_names = false;
            self.update_jit_names(symbols);
        }
        self.retry_ticks += u32::from(!self.waiting.is_empty());
        let ticks = self.retry_ticks;
        if !self.waiting.is_empty()
            && (is_last || ticks.is_power_of_two() || ticks.is_multiple_of(MAX_RETRY_TICKS))
        {
            // `add_place` adds to `items`, but these names are late.
            std::mem::swap(&mut self.items, &mut self.late_items);
            while let Some(&(offset, role)) = self.waiting.last()
                && self.add_place(symbols, offset, role, archiver).is_ok()
            {
                self.waiting.pop();
            }
            std::mem::swap(&mut self.items, &mut self.late_items);
        }
        if self.has_pages_in_use {
            self.has_pages_in_use = false;
            symbols.release_pages(self.dso);
        }
        !self.late_items.is_empty()
    }

    fn update_jit_names(&mut self, symbols: &Symbols) {
        let mut places = std::mem::take(&mut self.jit_addresses);
        self.jit_pieces.clear();
        for (&address, written) in &mut places {
            *written = self.add_jit_history(symbols, address, *written);
        }
        self.jit_addresses = places;
    }

    pub fn put(&mut self, out: &mut BytesMut) {
        self.items.put(&self.subject, false, out);
        self.late_items.put(&self.subject, true, out);
    }
}

fn jit_piece_at(
    symbols: &Symbols,
    place: Place,
) -> Option<(Range<u64>, Property<'_>, Fingerprint)> {
    let (piece, function, since) = symbols.compiled_at(place)?;
    let name = symbols.raw_name(function);
    let fingerprint = foldhash::quality::FixedState::default().hash_one((&piece, function, name));
    Some((piece, Property::JitFunction { function: function.range(), name, since }, fingerprint))
}

pub fn one_byte(offset: u64) -> Range<u64> {
    offset..offset.saturating_add(1)
}
