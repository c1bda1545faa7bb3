//! What a file has been told of one binary, and what it is yet to be told.

use std::hash::BuildHasher;
use std::ops::Range;

use bytes::BytesMut;
use foldhash::{HashMap, HashSet};

use super::Depth;
use super::archive::{Archive, Archiver};
use crate::format::names::{Fact, Items};
use crate::symbols::jit::{Era, era_of};
use crate::symbols::unwind::is_entry;
use crate::symbols::{DsoId, Origin, Place, SymbolId, Symbols, Unreadable};

/// Past this many, places are forgotten, which costs only time.
const MAX_PLACES: usize = 1 << 17;
/// Of the places that may get a name later, or another one. Further ones get none that way.
const MAX_WAITING: usize = 1 << 18;
/// A binary that cannot be read is tried again less and less often, down to one chance in so many.
const MAX_PAUSE: u32 = 64;

/// How an address appears in a sample. It says what a reader is going to ask about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Sampled,
    Frame,
    /// The first user frame of a walk by frame pointers.
    WalkedLeaf,
    /// A later one.
    Return,
}

impl Role {
    pub const ALL: [Self; 4] = [Self::Sampled, Self::Frame, Self::WalkedLeaf, Self::Return];
}

/// Tells one piece of a JIT compiler's function from any other.
type Fingerprint = u64;

pub struct Binary {
    dso: DsoId,
    subject: Vec<u8>,
    is_compiled: bool,
    depth: Depth,
    places: HashSet<(u64, Role)>,
    /// Where those start that the file has, by whether they have a name.
    functions: HashSet<(u64, bool)>,
    was_read: bool,
    archive: Option<Box<Archive>>,
    items: Items,
    late_items: Items,
    /// The places that it could not be read for.
    waiting: Vec<(u64, Role)>,
    chances_missed: u32,
    /// For each address of JIT code, the latest era that the file has, and what it has for that.
    compiled: HashMap<u64, (Era, Option<Fingerprint>)>,
    /// The latest piece that was written at each start.
    pieces: HashMap<u64, Fingerprint>,
    pub has_changed: bool,
    has_pages_in_use: bool,
}

impl Binary {
    /// `None` for what needs no names.
    pub fn new(symbols: &Symbols, dso: DsoId, depth: Depth) -> Option<Self> {
        let description = &symbols.dso(dso).description;
        Some(Self {
            dso,
            subject: description.subject()?.encode(),
            is_compiled: matches!(description.origin, Origin::Jit(_)),
            depth,
            places: HashSet::default(),
            functions: HashSet::default(),
            was_read: false,
            archive: None,
            items: Items::default(),
            late_items: Items::default(),
            waiting: Vec::new(),
            chances_missed: 0,
            compiled: HashMap::default(),
            pieces: HashMap::default(),
            has_changed: false,
            has_pages_in_use: false,
        })
    }

    pub fn is_new(&mut self, offset: u64, role: Role) -> bool {
        if self.places.len() == MAX_PLACES {
            self.places.clear();
        }
        self.places.insert((offset, role))
    }

    pub fn may_have_late_names(&self) -> bool {
        !self.waiting.is_empty() || !self.compiled.is_empty() || !self.late_items.is_empty()
    }

    /// With `may_wait`, what is not known now may be later.
    pub fn name(
        &mut self,
        symbols: &Symbols,
        (address, offset): (u64, u64),
        role: Role,
        may_wait: bool,
        archiver: &mut Archiver,
    ) {
        if self.is_compiled && may_wait {
            let written = self.add_history(symbols, address, (era_of(offset, address), None));
            if self.compiled.len() < MAX_WAITING {
                self.compiled.insert(address, written);
            }
        } else if self.is_compiled {
            if let Some((piece, fact, fingerprint)) =
                compiled_at(symbols, Place { dso: self.dso, offset })
                && self.is_new_piece(&piece, fingerprint)
            {
                self.items.add(piece, &fact);
            }
        } else if self.describe(symbols, offset, role, archiver).is_err() {
            archiver.note_missing(symbols, self.dso);
            if may_wait && self.waiting.len() < MAX_WAITING {
                self.waiting.push((offset, role));
            }
        }
    }

    /// Adds what an address has held since `written`, and returns the last of that. A piece can take
    /// the place of an earlier one, so all are late: a reader then gets them in their order.
    fn add_history(
        &mut self,
        symbols: &Symbols,
        address: u64,
        mut written: (Era, Option<Fingerprint>),
    ) -> (Era, Option<Fingerprint>) {
        for (era, place) in symbols.history(self.dso, address, written.0) {
            let Some((piece, fact, fingerprint)) = compiled_at(symbols, place) else { continue };
            let found = (era, Some(fingerprint));
            if std::mem::replace(&mut written, found) != found
                && self.is_new_piece(&piece, fingerprint)
            {
                self.late_items.add(piece, &fact);
            }
        }
        written
    }

    fn is_new_piece(&mut self, piece: &Range<u64>, fingerprint: Fingerprint) -> bool {
        if self.pieces.len() == MAX_WAITING {
            self.pieces.clear();
        }
        self.pieces.insert(piece.start, fingerprint) != Some(fingerprint)
    }

    fn describe(
        &mut self,
        symbols: &Symbols,
        offset: u64,
        role: Role,
        archiver: &mut Archiver,
    ) -> Result<(), Unreadable> {
        let mut place = Place { dso: self.dso, offset };
        self.has_pages_in_use = true;
        let symbol = self.add_function(symbols, place)?;
        if !std::mem::replace(&mut self.was_read, true) {
            self.add_binary(symbols, archiver);
        }
        self.add_to_archive(symbols, place, symbol.filter(|_| role == Role::Sampled), archiver);
        let is_call = role == Role::Return && symbols.follows_call(place) == Some(true);
        if is_call {
            place.offset = offset.wrapping_sub(1);
            self.add_function(symbols, place)?;
            self.add_to_archive(symbols, place, None, archiver);
        } else if role == Role::Return {
            self.items.add(one_byte(offset), &Fact::AfterNoCall);
        }
        if matches!(role, Role::WalkedLeaf | Role::Return) && is_entry(symbols, place, !is_call) {
            self.items.add(one_byte(place.offset), &Fact::EntryPoint);
        }
        Ok(())
    }

    fn add_binary(&mut self, symbols: &Symbols, archiver: &mut Archiver) {
        if symbols.has_had_debug_info(self.dso) {
            self.items.add(0..0, &Fact::DebugInfo);
        }
        if symbols.is_archived(self.dso)
            || self.depth == Depth::Archive && symbols.is_here(self.dso)
        {
            self.items.add(0..0, &Fact::Archived);
            self.archive = Some(Box::default());
        } else {
            archiver.note_missing(symbols, self.dso);
        }
    }

    /// Returns the symbol that is shown for the place.
    fn add_function(
        &mut self,
        symbols: &Symbols,
        place: Place,
    ) -> Result<Option<SymbolId>, Unreadable> {
        let found = symbols.symbols_at(place)?;
        let is_new = |symbol: &SymbolId| !self.functions.contains(&(symbol.range().start, true));
        let new = Vec::from_iter(found.iter().copied().filter(is_new));
        if !new.is_empty() || found.is_empty() {
            symbols.mark_described(place)?;
        }
        for symbol in new {
            self.functions.insert((symbol.range().start, true));
            self.items.add(symbol.range(), &Fact::Symbol { name: symbols.raw_name(symbol) });
        }
        if found.is_empty() {
            match symbols.nameless_function_at(place) {
                Some(range) if self.functions.insert((range.start, false)) => {
                    self.items.add(range, &Fact::NamelessFunction);
                }
                Some(_) => {}
                None => self.items.add(one_byte(place.offset), &Fact::Nameless),
            }
        }
        Ok(found.into_iter().find(|symbol| symbol.range().contains(&place.offset)))
    }

    /// `sampled` is the function whose code is needed.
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
                // It was just read.
                let _ = self.add_function(symbols, target);
            }
        }
    }

    /// Returns whether there may be more to write.
    pub fn catch_up(&mut self, symbols: &Symbols, is_last: bool, archiver: &mut Archiver) -> bool {
        if std::mem::take(&mut self.has_changed) {
            self.rename_compiled(symbols);
        }
        self.chances_missed += u32::from(!self.waiting.is_empty());
        let missed = self.chances_missed;
        if !self.waiting.is_empty()
            && (is_last || missed.is_power_of_two() || missed.is_multiple_of(MAX_PAUSE))
        {
            // `describe` adds to the items that are on time.
            std::mem::swap(&mut self.items, &mut self.late_items);
            while let Some(&(offset, role)) = self.waiting.last()
                && self.describe(symbols, offset, role, archiver).is_ok()
            {
                self.waiting.pop();
            }
            std::mem::swap(&mut self.items, &mut self.late_items);
        }
        if std::mem::take(&mut self.has_pages_in_use) {
            symbols.release_pages(self.dso);
        }
        !self.late_items.is_empty()
    }

    fn rename_compiled(&mut self, symbols: &Symbols) {
        let mut places = std::mem::take(&mut self.compiled);
        self.pieces.clear();
        for (&address, written) in &mut places {
            *written = self.add_history(symbols, address, *written);
        }
        self.compiled = places;
    }

    pub fn put(&mut self, out: &mut BytesMut) {
        self.items.put(&self.subject, false, out);
        self.late_items.put(&self.subject, true, out);
    }
}

fn compiled_at(symbols: &Symbols, place: Place) -> Option<(Range<u64>, Fact<'_>, Fingerprint)> {
    let (piece, function, since) = symbols.compiled_at(place)?;
    let name = symbols.raw_name(function);
    let fingerprint = foldhash::quality::FixedState::default().hash_one((&piece, function, name));
    Some((piece, Fact::Compiled { function: function.range(), name, since }, fingerprint))
}

pub fn one_byte(offset: u64) -> Range<u64> {
    offset..offset.saturating_add(1)
}
