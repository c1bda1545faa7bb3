//! Synthesizes side-band records for what the kernel has not reported: its own text and modules,
//! and the tasks, mappings and cgroups that already exist.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use foldhash::HashMap;
use log::warn;
use object::Object;

use crate::format::attr::{Attr, Flags};
use crate::format::record::Mode;
use crate::format::side_band::{BuildId, Comm, Encoder, FileIdentity, Mmap, Task, map_bits};
use crate::format::{Pid, Tid};
use crate::host::cgroups::Hierarchy;
use crate::host::privileges::remedy;
use crate::host::procfs;
use crate::host::running_kernel;
use crate::machine::is_anonymous;
use crate::symbols::image::{Image, open_regular};

pub struct Describer {
    with_data_maps: bool,
    /// Caches the build id of each file seen so far. `None` if build ids are not wanted.
    build_ids: Option<HashMap<FileIdentity, Option<BuildId>>>,
}

impl Describer {
    /// The records will have the form of the `side_band` event's. Files can change, so a describer
    /// and its cache of build ids should be short-lived.
    pub fn new(side_band: &Attr) -> Self {
        let build_ids = side_band.has(Flags::BUILD_ID).then(HashMap::default);
        Self { with_data_maps: side_band.has(Flags::MMAP_DATA), build_ids }
    }

    pub fn kernel(&self, encoder: &mut Encoder) {
        let Some((anchor, start)) = running_kernel::text_anchor() else {
            warn!(
                "the kernel hides its addresses, so its samples will have no symbols; lower \
                 kernel.kptr_restrict and kernel.perf_event_paranoid, or {}",
                remedy("CAP_SYSLOG")
            );
            return;
        };
        let modules = running_kernel::modules();
        let mut write =
            |name: String, start: u64, len: u64, file_offset, build_id: Option<BuildId>| {
                // A module's size includes its data, which lies elsewhere. So end it at the next
                // one.
                let next =
                    modules.iter().map(|module| module.start).filter(|&next| next > start).min();
                encoder.mmap(&Mmap {
                    mode: Mode::Kernel,
                    pid: Pid::NONE,
                    tid: Tid(0),
                    start,
                    len: len.min(next.unwrap_or(u64::MAX) - start),
                    file_offset,
                    identity: match build_id {
                        Some(id) if self.build_ids.is_some() => FileIdentity::Build(id),
                        _ => FileIdentity::UNKNOWN,
                    },
                    protection: map_bits::READ | map_bits::EXECUTE,
                    flags: 0,
                    path: name.as_bytes(),
                });
            };
        write(
            format!("[kernel.kallsyms]{anchor}"),
            start,
            running_kernel::text_len(),
            start,
            running_kernel::build_id(),
        );
        for module in &modules {
            write(
                format!("[{}]", module.name),
                module.start,
                module.len,
                0,
                running_kernel::module_build_id(&module.name),
            );
        }
    }

    /// Describes a process that is new to the recording, with FORK, COMM and MMAP records.
    pub fn process(&mut self, pid: Pid, encoder: &mut Encoder) {
        let Some(status) = procfs::status(pid.main_thread()) else { return };
        let threads = threads_of(pid);
        for &tid in &threads {
            let Some(name) = procfs::thread_name(tid) else { continue };
            let parent = if tid == pid.main_thread() { status.parent } else { pid };
            encoder.fork(&Task {
                pid,
                tid,
                parent_pid: parent,
                parent_tid: parent.main_thread(),
                synthesized: true,
            });
            encoder.comm(&Comm { pid, tid, name: &name, exec: false });
        }
        self.mappings(pid, &procfs::maps(&threads).unwrap_or_default(), encoder);
    }

    /// Describes a known process again. It writes no FORK record, which would make perf forget what
    /// it knows of the process. Returns whether the mappings could be read.
    pub fn process_again(&mut self, pid: Pid, encoder: &mut Encoder) -> bool {
        let threads = threads_of(pid);
        for &tid in &threads {
            if let Some(name) = procfs::thread_name(tid) {
                encoder.comm(&Comm { pid, tid, name: &name, exec: false });
            }
        }
        procfs::maps(&threads).map(|maps| self.mappings(pid, &maps, encoder)).is_some()
    }

    fn mappings(&mut self, pid: Pid, maps: &[u8], encoder: &mut Encoder) {
        let mut anonymous_code = Vec::new();
        for line in maps.split(|&byte| byte == b'\n') {
            let Some(mut map) = procfs::parse_map(line, pid) else { continue };
            if map.is_executable() {
                map.identity = self.build_id(&map).map_or(map.identity, FileIdentity::Build);
            }
            if map.is_executable() || self.with_data_maps && map.protection & map_bits::READ != 0 {
                encoder.mmap(&map);
            }
            if map.is_executable() && is_anonymous(&map) {
                anonymous_code.push(map);
            }
        }
        if !anonymous_code.is_empty() {
            self.moved_text(pid, &anonymous_code, encoder);
        }
    }

    /// To get huge pages, a program can copy its text to anonymous memory at the same address. This
    /// describes such a region as the file mapping that it replaced.
    fn moved_text(&self, pid: Pid, anonymous: &[Mmap], encoder: &mut Encoder) -> Option<()> {
        let link = PathBuf::from(format!("/proc/{}/exe", pid.0));
        let file = open_regular(&link).ok()?;
        let path = link.read_link().ok()?;
        let image = Image::new(&file)?;
        let metadata = file.metadata().ok()?;
        let shift = procfs::entry_point(pid)?.wrapping_sub(image.elf()?.entry());
        let (major, minor) = (rustix::fs::major(metadata.dev()), rustix::fs::minor(metadata.dev()));
        let identity = match image.build_id() {
            Some(id) if self.build_ids.is_some() => FileIdentity::Build(id),
            _ => FileIdentity::Inode { major, minor, inode: metadata.ino(), generation: 0 },
        };
        for (address, offsets) in image.code_segments() {
            let text = address.wrapping_add(shift);
            for map in anonymous {
                let start = map.start.max(text);
                let end =
                    (map.start + map.len).min(text.saturating_add(offsets.end - offsets.start));
                if start < end {
                    let file_offset = offsets.start + (start - text);
                    let path = path.as_os_str().as_bytes();
                    encoder.mmap(&Mmap {
                        start,
                        len: end - start,
                        file_offset,
                        identity,
                        path,
                        ..*map
                    });
                }
            }
        }
        Some(())
    }

    /// The build id of the file that is actually mapped. Its path may lead to another file by now.
    fn build_id(&mut self, map: &Mmap) -> Option<BuildId> {
        let FileIdentity::Inode { inode: inode @ 1.., .. } = map.identity else { return None };
        *self.build_ids.as_mut()?.entry(map.identity).or_insert_with(|| {
            let process = PathBuf::from(format!("/proc/{}", map.pid.0));
            let exact =
                process.join(format!("map_files/{:x}-{:x}", map.start, map.start + map.len));
            let by_name = process
                .join("root")
                .join(Path::new(OsStr::from_bytes(map.path)).strip_prefix("/").ok()?);
            let is_same =
                |file: &std::fs::File| file.metadata().is_ok_and(|file| file.ino() == inode);
            let file = open_regular(&exact)
                .ok()
                .or_else(|| open_regular(&by_name).ok().filter(is_same))?;
            Image::new(&file)?.build_id()
        })
    }
}

/// The main thread comes first.
fn threads_of(pid: Pid) -> Vec<Tid> {
    let mut threads = procfs::threads(pid);
    threads.sort_by_key(|&tid| tid != pid.main_thread());
    threads
}

pub fn cgroups(encoder: &mut Encoder) {
    for (id, path) in Hierarchy::find().iter().flat_map(Hierarchy::walk) {
        encoder.cgroup(id, path.as_os_str().as_bytes());
    }
}
