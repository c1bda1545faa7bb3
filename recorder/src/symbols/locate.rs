//! Finds a recorded binary, its debug file and its source files on this machine.

use std::ffi::OsStr;
use std::fs::File;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use object::Object;

use super::budget::Budget;
use super::debuginfod::{Artifact, Debuginfod};
use super::description::Inode;
use super::identity::{FileVersion, Provenance};
use super::image::{Image, open_regular};
use super::split::SplitFiles;
use crate::format::Pid;
use crate::format::side_band::BuildId;

const DELETED: &[u8] = b" (deleted)";

/// The user's choice of where symbols come from.
#[derive(Debug, Default)]
pub struct SymbolSources {
    /// The directory that is used in place of `/`.
    pub symfs: Option<PathBuf>,
    pub kallsyms: Option<PathBuf>,
    pub vmlinux: Option<PathBuf>,
    pub debuginfod: Option<Debuginfod>,
    /// Whether the recording is the only source of symbols, so that no file is opened.
    pub is_recording_only: bool,
    /// Limits the memory that is allocated for other users' binaries.
    pub budget: Budget,
}

/// A process that mapped a binary. Its /proc entries may lead to a file that we cannot open by
/// path, such as one in a container.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapper {
    pub pid: Pid,
    /// Where the process maps the binary. Empty if it does not, and only shares its mounts with a
    /// process that does.
    pub addresses: Range<u64>,
}

impl Mapper {
    /// A link to the mapped file, even a deleted one. It exists for as long as the mapping does.
    pub fn mapped_file(&self) -> PathBuf {
        let Range { start, end } = self.addresses;
        format!("/proc/{}/map_files/{start:x}-{end:x}", self.pid.0).into()
    }

    /// The process's `/proc/PID/fd` links to a deleted file. Unlike the links in `map_files`, they
    /// can be opened without privilege.
    fn descriptors_of(&self, path: &[u8]) -> impl Iterator<Item = PathBuf> {
        const MAX_DESCRIPTORS: usize = 1024;
        let is_deleted = path.ends_with(DELETED) && !self.addresses.is_empty();
        let directory = if is_deleted {
            std::fs::read_dir(format!("/proc/{}/fd", self.pid.0)).ok()
        } else {
            None
        };
        let links = directory.into_iter().flatten().take(MAX_DESCRIPTORS).flatten();
        links.map(|link| link.path()).filter(move |link| {
            link.read_link().is_ok_and(|target| target.as_os_str().as_bytes() == path)
        })
    }

    pub fn still_maps_a_file(&self) -> bool {
        !self.addresses.is_empty() && self.mapped_file().read_link().is_ok()
    }
}

/// The binary to look for, as a recording describes it.
pub struct Wanted<'a> {
    pub path: &'a [u8],
    pub build_id: Option<BuildId>,
    pub inode: Option<Inode>,
    pub mappers: &'a [Mapper],
    pub provenance: Provenance,
}

impl Wanted<'_> {
    fn path(&self) -> &Path {
        Path::new(OsStr::from_bytes(self.path.strip_suffix(DELETED).unwrap_or(self.path)))
    }
}

/// The result of looking for a binary.
#[derive(Clone, Default)]
pub struct Found {
    pub binary: Option<Arc<Image>>,
    /// The file's version, if the binary was identified only by its inode.
    pub version: Option<FileVersion>,
    /// The binary was not found, and a different ELF file is at its path.
    pub saw_different_file: bool,
}

pub fn open_image(path: &Path) -> Option<Image> {
    Image::new(&open_regular(path).ok()?)
}

pub fn under(root: &Path, path: &Path) -> PathBuf {
    root.join(path.strip_prefix("/").unwrap_or(path))
}

fn by_build_id(id: BuildId) -> String {
    let id = id.to_string();
    format!(".build-id/{}/{}", &id[..2], &id[2..])
}

impl SymbolSources {
    fn root(&self) -> &Path {
        self.symfs.as_deref().unwrap_or(Path::new("/"))
    }

    /// The processes whose /proc entries are searched. With `--symfs` there are none.
    fn searched_mappers<'a>(&self, mappers: &'a [Mapper]) -> &'a [Mapper] {
        if self.symfs.is_none() { mappers } else { &[] }
    }

    /// The root directories to search: our own or `--symfs`, then those of live processes.
    fn roots(&self, mappers: &[Mapper]) -> Vec<PathBuf> {
        let mappers = self.searched_mappers(mappers).iter();
        let live = mappers.map(|mapper| format!("/proc/{}/root", mapper.pid.0).into());
        [self.root().to_owned()]
            .into_iter()
            .chain(live.filter(|root: &PathBuf| root.exists()))
            .collect()
    }

    /// The paths at which a binary may be, starting with its recorded path. Each may lead to a
    /// different file by now.
    fn candidate_paths(&self, wanted: &Wanted) -> impl Iterator<Item = PathBuf> {
        let mappers = self.searched_mappers(wanted.mappers).iter().rev();
        let through_descriptors =
            mappers.clone().flat_map(|mapper| mapper.descriptors_of(wanted.path));
        let through_mappers = mappers.flat_map(|mapper| {
            let process = PathBuf::from(format!("/proc/{}", mapper.pid.0));
            let mapped =
                (!mapper.addresses.is_empty()).then(|| [mapper.mapped_file(), process.join("exe")]);
            [under(&process.join("root"), wanted.path())]
                .into_iter()
                .chain(mapped.into_iter().flatten())
        });
        [under(self.root(), wanted.path())]
            .into_iter()
            .chain(through_mappers)
            .chain(through_descriptors)
    }

    /// Opens the file that now has the wanted binary's inode.
    pub fn with_inode(&self, wanted: &Wanted) -> Option<(File, FileVersion)> {
        self.candidate_paths(wanted).find_map(|path| {
            let file = open_regular(&path).ok()?;
            let version = FileVersion::of(&file, wanted.inode?, wanted.provenance)?;
            Some((file, version))
        })
    }

    /// The path of a build's entry in perf's build-id cache: a directory, or in old caches the file
    /// itself.
    pub fn cache_entry(&self, id: BuildId) -> Option<PathBuf> {
        let cache = match (&self.symfs, std::env::var_os("PERF_BUILDID_DIR")) {
            (Some(symfs), _) => symfs.join(".debug"),
            (None, Some(dir)) => dir.into(),
            (None, None) => std::env::home_dir()?.join(".debug"),
        };
        Some(cache.join(by_build_id(id)))
    }

    /// The file from debuginfod, if it has one. No request is made until the iterator is advanced.
    fn fetched(&self, id: BuildId, artifact: Artifact) -> impl Iterator<Item = PathBuf> {
        self.debuginfod.iter().filter_map(move |server| server.fetch(id, artifact.clone()))
    }

    /// Opens a source file of the build `id`: locally with `open_local`, or else from debuginfod.
    pub fn source(
        &self,
        path: &str,
        id: Option<BuildId>,
        mut open_local: impl FnMut(&Path) -> Option<File>,
    ) -> Option<File> {
        let mut local =
            self.symfs.iter().map(|root| under(root, path.as_ref())).chain([path.into()]);
        local.find_map(|path| open_local(&path)).or_else(|| {
            self.fetched(id?, Artifact::Source(path.into())).find_map(|it| open_regular(&it).ok())
        })
    }

    pub fn split_files(&self, wanted: &Wanted) -> SplitFiles {
        SplitFiles::new(self.roots(wanted.mappers), wanted.path().into(), self.budget.clone())
    }

    /// Finds a debug file with this build id: in the directories that are indexed by build id, then
    /// among `candidates`, then through debuginfod.
    pub fn with_build_id(
        &self,
        id: BuildId,
        candidates: impl IntoIterator<Item = PathBuf>,
    ) -> Option<Image> {
        let indexed =
            under(self.root(), Path::new("/usr/lib/debug")).join(by_build_id(id) + ".debug");
        let cached = self.cache_entry(id).map(|entry| entry.join("debug"));
        let mut images = [indexed]
            .into_iter()
            .chain(cached)
            .chain(candidates)
            .chain(self.fetched(id, Artifact::DebugFile))
            .filter_map(|path| open_image(&path));
        images.find(|image| image.build_id() == Some(id))
    }

    /// Whether `--kallsyms` or `--vmlinux` was given.
    pub fn override_kernel_symbols(&self) -> bool {
        self.kallsyms.is_some() || self.vmlinux.is_some()
    }

    pub fn given_vmlinux(&self) -> Option<Image> {
        open_image(self.vmlinux.as_ref()?)
    }

    pub fn vmlinux(&self, id: BuildId, release: &str) -> Option<Image> {
        let paths = [
            format!("/usr/lib/debug/boot/vmlinux-{release}"),
            format!("/usr/lib/debug/lib/modules/{release}/vmlinux"),
            format!("/boot/vmlinux-{release}"),
            format!("/lib/modules/{release}/build/vmlinux"),
        ];
        let cached = self.cache_entry(id).map(|entry| entry.join("elf"));
        self.with_build_id(
            id,
            paths.map(|path| under(self.root(), Path::new(&path))).into_iter().chain(cached),
        )
    }

    /// Finds the binary. `read` turns each candidate file into an image.
    pub fn find(&self, wanted: &Wanted, read: impl Fn(&File) -> Option<Image>) -> Found {
        let open = |path: &Path| read(&open_regular(path).ok()?);
        let by_name = under(self.root(), wanted.path());
        let can_check_inode = self.symfs.is_none() && wanted.provenance.is_this_host();
        let mut version = None;
        let binary = match (wanted.build_id, wanted.inode) {
            (Some(id), _) => {
                let cached =
                    self.cache_entry(id).into_iter().flat_map(|entry| [entry.join("elf"), entry]);
                let candidate_paths = self
                    .candidate_paths(wanted)
                    .chain(cached)
                    .chain(self.fetched(id, Artifact::Binary));
                candidate_paths
                    .filter_map(|path| open(&path))
                    .find(|image| image.build_id() == Some(id))
            }
            (None, Some(_)) if can_check_inode => {
                self.with_inode(wanted).and_then(|(file, found)| {
                    version = Some(found);
                    read(&file)
                })
            }
            // On another machine or under `--symfs`, the inode need not match, and the path is all
            // that is left to go by.
            (None, _) => match self.with_inode(wanted) {
                Some((file, _)) => read(&file),
                None if wanted.path.ends_with(DELETED) => None,
                None => open(&by_name),
            },
        };
        let saw_different_file = binary.is_none() && open_image(&by_name).is_some();
        Found { binary: binary.map(Arc::new), version, saw_different_file }
    }

    /// Finds the separate debug file. If `binary` is `None`, that takes a recorded build id.
    pub fn debug_file(&self, wanted: &Wanted, binary: Option<&Image>) -> Option<Image> {
        let path = wanted.path();
        let roots = self.roots(wanted.mappers);
        let id = binary.map_or(wanted.build_id, Image::build_id);
        let link = binary.and_then(|binary| binary.elf()?.gnu_debuglink().ok()?);
        let directory = path.parent()?;
        let global = Path::new("/usr/lib/debug");
        let beside = path.with_added_extension("debug");
        let mut paths = vec![under(global, &beside), under(global, path), beside];
        if let Some(id) = id {
            paths.push(global.join(by_build_id(id) + ".debug"));
        }
        if let Some(name) =
            link.and_then(|(name, _)| Path::new(OsStr::from_bytes(name)).file_name())
        {
            let directories =
                [directory.to_owned(), directory.join(".debug"), under(global, directory)];
            paths.extend(
                directories
                    .map(|directory| directory.join(name))
                    .into_iter()
                    .filter(|linked| linked != path),
            );
        }
        let candidates = roots.iter().flat_map(|root| paths.iter().map(|path| under(root, path)));
        match id {
            Some(id) => self.with_build_id(id, candidates),
            None => {
                let checksum = link?.1;
                candidates
                    .filter_map(|path| open_image(&path))
                    .find(|image| image.checksum() == checksum)
            }
        }
    }
}
