//! Pins binaries: opens each one as soon as it is mapped, and keeps it open or copies it. By the
//! time that a sample needs a binary, it may have been deleted or overwritten, and its process and
//! container may be gone.
//!
//! A binary is unpinned once no process is found to map it, and all samples up to that moment have
//! been processed.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use super::image::Image;
use super::locate::{Found, Mapper, Wanted};
use super::{Description, Origin, Symbols};

const MAX_PINS: usize = 1024;
/// The size of the largest binary that is copied into memory.
const MAX_BYTES_PER_COPY: u64 = 4 << 20;
/// The limit on all copies together.
const MAX_TOTAL_COPIED_BYTES: u64 = 8 << 20;
/// A file that was modified this recently may be under development, and be overwritten soon.
const RECENT: Duration = Duration::from_secs(24 * 3600);
/// The shortest and longest interval between checks that a binary is still mapped. The interval
/// grows with the time since it was last mapped.
const CHECK_INTERVALS_NS: (u64, u64) = (500_000_000, 4_000_000_000);

/// One pinned binary. Times are by the recording's clock.
struct Pin {
    found: Found,
    last_mapped: u64,
    next_check: u64,
    /// When a check found that no process maps the binary any more.
    unmapped_at: Option<u64>,
}

#[derive(Default)]
pub struct PinnedBinaries {
    pins: HashMap<Description, Pin>,
    copied_bytes: u64,
    /// How long after its timestamp a sample can arrive.
    lateness_ns: u64,
}

impl PinnedBinaries {
    /// `None` if the binary is not pinned, or is seen to have been overwritten in place.
    pub fn get(&self, description: &Description) -> Option<Found> {
        let found = &self.pins.get(description)?.found;
        found.binary.as_ref()?.is_intact().then(|| found.clone())
    }

    /// Notes that a binary was mapped again at `time`. Returns whether it is pinned and intact.
    fn renew(&mut self, description: &Description, time: u64) -> bool {
        let is_pinned = self.get(description).is_some();
        if let Some(pin) = self.pins.get_mut(description) {
            pin.last_mapped = pin.last_mapped.max(time);
            pin.next_check = pin.last_mapped;
            pin.unmapped_at = None;
        }
        is_pinned
    }

    fn add(&mut self, description: Description, found: Found, time: u64) {
        let Some(binary) = &found.binary else { return };
        binary.release_pages();
        self.pins.insert(
            description,
            Pin { found, last_mapped: time, next_check: time, unmapped_at: None },
        );
        self.recount_copied_bytes();
    }

    fn recount_copied_bytes(&mut self) {
        let copies = self.pins.values().filter_map(|it| it.found.binary.as_ref()?.copied_bytes());
        self.copied_bytes = copies.sum::<usize>() as u64;
    }

    /// Maps the file or copies it. A mapping changes when its file is overwritten, and keeps the
    /// file system from being unmounted. So a small file that was mapped during the recording is
    /// copied, if it was modified recently or is not on the root file system.
    fn read(&self, file: &File, is_new_mapping: bool) -> Option<Image> {
        let metadata = file.metadata().ok()?;
        let is_recently_modified =
            || metadata.modified().is_ok_and(|it| !it.elapsed().is_ok_and(|age| age > RECENT));
        let is_on_other_file_system =
            || std::fs::metadata("/").is_ok_and(|root| root.dev() != metadata.dev());
        let room = MAX_BYTES_PER_COPY.min(MAX_TOTAL_COPIED_BYTES.saturating_sub(self.copied_bytes));
        if is_new_mapping
            && metadata.len() <= room
            && (is_recently_modified() || is_on_other_file_system())
        {
            Image::copy_of(file)
        } else {
            Image::new(file)
        }
    }
}

/// Rules out the files from which some JIT compilers map their code, which change all the time.
fn is_elf(file: &File) -> bool {
    let mut magic = [0; 4];
    file.read_exact_at(&mut magic, 0).is_ok() && magic == object::elf::ELFMAG
}

impl Symbols {
    pub fn pinned_binary(&self, description: &Description) -> Option<Arc<Image>> {
        self.pinned.get(description)?.binary
    }

    /// Pins the file that `mapper` mapped at `time`, which is 0 if that was before the recording.
    /// For a file without a build id, returns its [`super::Inode::edition`].
    ///
    /// For JIT code it only remembers the process, whose JIT map may be needed after it has exited.
    pub fn pin(&mut self, mut description: Description, mapper: Mapper, time: u64) -> Option<u32> {
        if let Origin::Jit(pid) = description.origin {
            self.authors.remember(pid, time);
        }
        let Origin::File { inode } = description.origin else { return None };
        let path = description.path.clone();
        let wanted = Wanted {
            path: &path,
            build_id: description.build_id,
            inode,
            mappers: &[mapper],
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
        if !self.pinned.renew(&description, time) && self.pinned.pins.len() < MAX_PINS {
            let read = |file: &File| self.pinned.read(file, time > 0);
            let found = match &opened {
                Some((file, version)) => Found {
                    binary: read(file).map(Arc::new),
                    version: Some(*version),
                    saw_different_file: false,
                },
                None => self.sources.find(&wanted, read),
            };
            self.pinned.add(description, found, time);
        }
        opened.map(|(_, version)| version.edition())
    }

    /// Unpins the binaries that no process maps, and that no sample still to come can need. All
    /// records up to the time `delivered` have been processed.
    pub fn unpin_unused(&mut self, delivered: u64, now: u64) {
        let Self { pinned, by_description, dsos, .. } = self;
        pinned.pins.retain(|description, pin| {
            if pin.unmapped_at.is_none() && pin.next_check < delivered {
                let dso = by_description.get(description).and_then(|id| dsos.get(id));
                let is_mapped = dso
                    .is_some_and(|dso| dso.mappers.borrow().iter().any(Mapper::still_maps_a_file));
                let (shortest, longest) = CHECK_INTERVALS_NS;
                let age = delivered.saturating_sub(pin.last_mapped);
                pin.next_check = delivered + (age / 2).clamp(shortest, longest);
                pin.unmapped_at = (!is_mapped).then_some(now);
            }
            pin.unmapped_at
                .is_none_or(|unmapped| delivered <= unmapped.saturating_add(pinned.lateness_ns))
        });
        pinned.recount_copied_bytes();
    }

    /// Delays unpinning by `lateness`. Samples that the kernel merges into histograms arrive up to
    /// one flush interval late.
    pub fn delay_unpinning(&mut self, lateness: Duration) {
        self.pinned.lateness_ns = lateness.as_nanos().try_into().unwrap_or(u64::MAX);
    }
}
