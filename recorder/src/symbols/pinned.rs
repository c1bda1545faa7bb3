//! Binaries that were taken hold of when they were mapped. By the time that a sample needs one, it
//! may be deleted or overwritten, and its process and container gone.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use super::image::Image;
use super::locate::{Found, User, Wanted};
use super::{Description, Origin, Symbols};

const MAX_HELD: usize = 1024;
/// Limits on those that are copied into memory: for each, and for all.
const MAX_COPY_BYTES: u64 = 4 << 20;
const MAX_COPIED_BYTES: u64 = 8 << 20;
/// A file as young as this may be one that is being worked on.
const FRESH: Duration = Duration::from_secs(24 * 3600);
/// Whether one is still mapped is asked less often as it gets older.
const CHECK_INTERVALS_NS: (u64, u64) = (500_000_000, 4_000_000_000);

/// Times are by the recording's clock.
struct Pin {
    found: Found,
    last_mapped: u64,
    next_check: u64,
    /// When no process was found to have it any more.
    left_at: Option<u64>,
}

#[derive(Default)]
pub struct PinnedBinaries {
    pins: HashMap<Description, Pin>,
    copied_bytes: u64,
    /// How much later than its time a sample can come.
    lateness_ns: u64,
}

impl PinnedBinaries {
    pub fn get(&self, description: &Description) -> Option<Found> {
        let found = &self.pins.get(description)?.found;
        found.binary.as_ref()?.is_intact().then(|| found.clone())
    }

    /// Returns whether it is held.
    fn renew(&mut self, description: &Description, time: u64) -> bool {
        let is_pinned = self.get(description).is_some();
        if let Some(pin) = self.pins.get_mut(description) {
            pin.last_mapped = pin.last_mapped.max(time);
            (pin.next_check, pin.left_at) = (pin.last_mapped, None);
        }
        is_pinned
    }

    fn add(&mut self, description: Description, found: Found, time: u64) {
        let Some(binary) = &found.binary else { return };
        binary.release_pages();
        self.pins
            .insert(description, Pin { found, last_mapped: time, next_check: time, left_at: None });
        self.count_copies();
    }

    fn count_copies(&mut self) {
        let copies = self.pins.values().filter_map(|it| it.found.binary.as_ref()?.copied_bytes());
        self.copied_bytes = copies.sum::<usize>() as u64;
    }

    /// A mapping shows what is written over its file, and keeps its file system from being
    /// unmounted. So a small file that is new, or that lies on another one than `/`, is copied.
    fn read(&self, file: &File, is_new_mapping: bool) -> Option<Image> {
        let facts = file.metadata().ok()?;
        let is_fresh =
            || facts.modified().is_ok_and(|it| !it.elapsed().is_ok_and(|age| age > FRESH));
        let is_mounted = || std::fs::metadata("/").is_ok_and(|root| root.dev() != facts.dev());
        let room = MAX_COPY_BYTES.min(MAX_COPIED_BYTES.saturating_sub(self.copied_bytes));
        match is_new_mapping && facts.len() <= room && (is_fresh() || is_mounted()) {
            true => Image::copy_of(file),
            false => Image::new(file),
        }
    }
}

/// A JIT compiler may map its code from a file, which changes all the time.
fn is_elf(file: &File) -> bool {
    let mut magic = [0; 4];
    file.read_exact_at(&mut magic, 0).is_ok() && magic == object::elf::ELFMAG
}

impl Symbols {
    pub fn pinned_binary(&self, description: &Description) -> Option<Arc<Image>> {
        self.pinned.get(description)?.binary
    }

    /// Takes hold of the file that `user` mapped at `time`, which is 0 if that was before the
    /// recording. Returns the edition of one that has no build id.
    pub fn pin(&mut self, mut description: Description, user: User, time: u64) -> Option<u32> {
        if let Origin::Jit(pid) = description.origin {
            self.authors.remember(pid, time);
        }
        let Origin::File { inode } = description.origin else { return None };
        let (path, users) = (&description.path.clone(), &[user]);
        let wanted = Wanted {
            path,
            build_id: description.build_id,
            inode,
            users,
            provenance: self.provenance,
        };
        let opened = match inode {
            Some(inode) => {
                let (file, version) = self
                    .sources
                    .with_inode(&wanted)
                    .filter(|(file, version)| version.changed_at <= time && is_elf(file))?;
                let inode = Some(super::Inode { edition: version.edition(), ..inode });
                description.origin = Origin::File { inode };
                Some((file, version))
            }
            None => None,
        };
        if !self.pinned.renew(&description, time) && self.pinned.pins.len() < MAX_HELD {
            let read = |file: &File| self.pinned.read(file, time > 0);
            let found = match &opened {
                Some((file, version)) => Found {
                    binary: read(file).map(Arc::new),
                    version: Some(*version),
                    saw_another: false,
                },
                None => self.sources.find(&wanted, read),
            };
            self.pinned.add(description, found, time);
        }
        opened.map(|(_, version)| version.edition())
    }

    /// Lets go of those that no process has had since before the samples that are still to come.
    /// All records up to `delivered` have been through, and it is `now`.
    pub fn release_pins(&mut self, delivered: u64, now: u64) {
        let Self { pinned, by_description, dsos, .. } = self;
        pinned.pins.retain(|description, pin| {
            if pin.left_at.is_none() && pin.next_check < delivered {
                let dso = by_description.get(description).and_then(|id| dsos.get(id));
                let is_mapped =
                    dso.is_some_and(|dso| dso.users.borrow().iter().any(User::still_maps_a_file));
                let (least, most) = CHECK_INTERVALS_NS;
                pin.next_check =
                    delivered + (delivered.saturating_sub(pin.last_mapped) / 2).clamp(least, most);
                pin.left_at = (!is_mapped).then_some(now);
            }
            pin.left_at.is_none_or(|left| delivered <= left.saturating_add(pinned.lateness_ns))
        });
        pinned.count_copies();
    }

    /// Samples that the kernel merges come up to an interval late.
    pub fn pin_longer(&mut self, lateness: Duration) {
        self.pinned.lateness_ns = lateness.as_nanos().try_into().unwrap_or(u64::MAX);
    }
}
