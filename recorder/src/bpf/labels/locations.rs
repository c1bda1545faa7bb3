//! Publishes recipes, and the [`Location`]s that say which of them apply where.

use std::sync::atomic::Ordering;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use aya::Ebpf;
use foldhash::HashMap;
use recorder_common::labels::path::Recipe;
use recorder_common::labels::{Location, MAX_LABELS, MAX_RECIPES, SETS, WAYS, key, recipe_number};
use zerocopy::IntoBytes;

use crate::bpf::map_array;
use crate::format::Pid;
use crate::perf::shared::SharedMemory;

/// What tells one process's location from others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProcessKey {
    pub pid: Pid,
    pub stack_start: u64,
    pub code_pages: u64,
}

impl ProcessKey {
    fn of_family(self) -> u64 {
        key::of_process(self.stack_start, self.code_pages)
    }
}

#[derive(Clone, Copy, Default)]
struct Slot {
    /// When it was last published, by a count. A free slot has 0, and a site's the greatest.
    age: u64,
    /// The process that it was published for.
    pid: Option<Pid>,
}

#[derive(Default)]
struct Published {
    recipes: HashMap<Recipe, u16>,
    /// The tag of each set of recipes that some site has.
    tags: HashMap<[u16; MAX_LABELS], u16>,
    slots: HashMap<u32, Slot>,
    count: u64,
}

pub struct Locations {
    recipes: SharedMemory,
    table: SharedMemory,
    published: Mutex<Published>,
}

impl Locations {
    pub(super) fn new(ebpf: &Ebpf) -> Result<Self> {
        Ok(Self::over(
            map_array(ebpf, "LABEL_RECIPES", MAX_RECIPES as usize * size_of::<Recipe>())?,
            map_array(ebpf, "LABEL_LOCATIONS", (SETS * WAYS) as usize * size_of::<Location>())?,
        ))
    }

    fn over(recipes: SharedMemory, table: SharedMemory) -> Self {
        Self { recipes, table, published: Mutex::default() }
    }

    fn published(&self) -> MutexGuard<'_, Published> {
        self.published.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the recipe's number.
    pub fn add_recipe(&self, recipe: Recipe) -> Result<u16> {
        let recipes = &mut self.published().recipes;
        let next = recipe_number::FIRST + recipes.len() as u16;
        let new = || {
            (u32::from(next) < MAX_RECIPES).then(|| {
                self.recipes
                    .store_words(usize::from(next) * size_of::<Recipe>(), recipe.as_bytes());
                next
            })
        };
        let number = recipes.get(&recipe).copied().or_else(new).with_context(|| {
            format!(
                "labels are read in {MAX_RECIPES} different ways already; record fewer binaries"
            )
        })?;
        recipes.insert(recipe, number);
        Ok(number)
    }

    pub fn recipe(&self, number: u64) -> Option<Recipe> {
        (number < MAX_RECIPES.into())
            .then(|| self.recipes.load_words(number as usize * size_of::<Recipe>()))
    }

    fn at(&self, index: u32) -> Location {
        self.table.load_words(index as usize * size_of::<Location>())
    }

    fn find(&self, key: u64) -> Option<(u32, Location)> {
        let indexes = (key::first_index(key)..).take(WAYS as usize);
        indexes.map(|index| (index, self.at(index))).find(|(_, it)| it.key == key)
    }

    /// Writes an entry. Its key is 0 meanwhile, so no program uses a half-written one.
    fn write(&self, index: u32, location: &Location) {
        let offset = index as usize * size_of::<Location>();
        if self.at(index) != *location {
            self.table.store_words(offset, Location { key: 0, ..*location }.as_bytes());
            self.table.word(offset).store(location.key, Ordering::Release);
        }
    }

    /// Replaces the entry with the same key, or else the oldest of its set.
    fn put(&self, published: &mut Published, location: &Location, pid: Option<Pid>, is_site: bool) {
        let age = |index: &u32| published.slots.get(index).map_or(0, |slot| slot.age);
        let oldest = || (key::first_index(location.key)..).take(WAYS as usize).min_by_key(age);
        let Some(index) = self.find(location.key).map(|it| it.0).or_else(oldest) else { return };
        if age(&index) == u64::MAX && self.at(index).key != location.key {
            return;
        }
        published.count += 1;
        published
            .slots
            .insert(index, Slot { age: if is_site { u64::MAX } else { published.count }, pid });
        self.write(index, location);
    }

    /// Publishes a process's location for its forks too, unless one of them turns out to differ.
    pub fn put_family(&self, process: ProcessKey, location: Location) {
        let mut published = self.published();
        let mut location = Location { key: process.of_family(), ..location };
        let differs = self.find(location.key).is_some_and(|(index, known)| {
            let is_own = published.slots.get(&index).is_some_and(|it| it.pid == Some(process.pid));
            known.is_ambiguous != 0 || known != location && !is_own
        });
        location.is_ambiguous = differs.into();
        self.put(&mut published, &location, Some(process.pid), false);
        drop(published);
        if differs {
            self.put_process(process, location);
        }
    }

    pub fn put_process(&self, process: ProcessKey, location: Location) {
        let key = key::with_pid(process.of_family(), process.pid.0 as u64);
        self.put(
            &mut self.published(),
            &Location { key, is_ambiguous: 0, ..location },
            Some(process.pid),
            false,
        );
    }

    /// Withdraws what was published under the pids of processes that have ended.
    pub fn forget_processes(&self, has_ended: impl Fn(Pid) -> bool) {
        let slots = &mut self.published().slots;
        for (index, _) in slots.extract_if(|_, slot| slot.pid.is_some_and(&has_ended)) {
            self.write(index, &Location::default());
        }
    }

    /// `location` must have its key.
    pub fn put_program(&self, location: &Location) {
        self.put(&mut self.published(), location, None, false);
    }

    /// Publishes the recipes of a site. Where two sites have one key, their labels are unknown.
    pub fn put_site(&self, key: u64, recipes: [u16; MAX_LABELS]) {
        let mut published = self.published();
        let mut location = Location { key, recipes, ..Location::default() };
        location.is_ambiguous = self.find(key).is_some_and(|(_, known)| known != location).into();
        self.put(&mut published, &location, None, true);
    }

    /// Publishes the recipes of a site that has a cookie, and returns the tag for that.
    pub fn put_tagged_site(&self, recipes: [u16; MAX_LABELS]) -> u16 {
        let mut published = self.published();
        let next = published.tags.len() as u16 + 1;
        // No site has the tag 0.
        if next == u16::MAX {
            return 0;
        }
        let tag = *published.tags.entry(recipes).or_insert(next);
        drop(published);
        self.put_site(key::of_site(tag.into()), recipes);
        tag
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn locations() -> Locations {
        let table = SharedMemory::private((SETS * WAYS) as usize * size_of::<Location>());
        Locations::over(SharedMemory::private(8), table)
    }

    fn process(pid: i32) -> ProcessKey {
        ProcessKey { pid: Pid(pid), stack_start: 0x7000, code_pages: 5 }
    }

    fn based_at(base: u64) -> Location {
        Location { bases: [base; MAX_LABELS], ..Location::default() }
    }

    #[test]
    fn forks_share_a_location_until_they_differ() {
        let (locations, family) = (locations(), process(1).of_family());
        locations.put_family(process(1), based_at(10));
        locations.put_family(process(2), based_at(10));
        assert_eq!(locations.find(family).unwrap().1, Location { key: family, ..based_at(10) });
        locations.put_family(process(3), based_at(30));
        locations.put_family(process(1), based_at(10));
        assert_eq!(locations.find(family).unwrap().1.is_ambiguous, 1);
        let own = |pid| locations.find(key::with_pid(family, pid)).map(|it| it.1.bases[0]);
        assert_eq!([1, 2, 3].map(own), [Some(10), None, Some(30)]);
        locations.forget_processes(|pid| pid == Pid(3));
        assert_eq!([1, 3].map(own), [Some(10), None]);
    }

    #[test]
    fn any_number_of_processes_leaves_a_site_in_place() {
        let locations = locations();
        let tag = locations.put_tagged_site([7; MAX_LABELS]);
        (1..40_000).for_each(|pid| locations.put_process(process(pid), based_at(1)));
        assert_eq!(locations.find(key::of_site(tag.into())).unwrap().1.recipes[0], 7);
    }
}
