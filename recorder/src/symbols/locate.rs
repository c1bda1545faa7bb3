//! Where on this machine a recorded binary and its debug file may be.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use object::Object;

use super::image::{Image, open_regular};
use crate::format::Pid;
use crate::format::side_band::BuildId;

/// The user's choice of where symbols come from.
#[derive(Clone, Debug, Default)]
pub struct Sources {
    /// The folder that stands for `/`.
    pub symfs: Option<PathBuf>,
    pub kallsyms: Option<PathBuf>,
}

/// A binary as a recording describes it.
pub struct Wanted<'a> {
    pub path: &'a [u8],
    pub build_id: Option<BuildId>,
    pub inode: Option<u64>,
    /// Processes that mapped it. One that still lives may see files that we do not.
    pub users: &'a [Pid],
}

#[derive(Default)]
pub struct Found {
    pub binary: Option<Image>,
    pub debug: Option<Image>,
    /// A file of the right name was passed over for being another build.
    pub saw_other_build: bool,
}

pub fn open_image(path: &Path) -> Option<Image> {
    Image::new(&open_regular(path).ok()?)
}

fn under(root: &Path, path: &Path) -> PathBuf {
    root.join(path.strip_prefix("/").unwrap_or(path))
}

fn by_build_id(id: BuildId) -> String {
    let id = id.to_string();
    format!(".build-id/{}/{}", &id[..2], &id[2..])
}

impl Sources {
    fn root(&self) -> &Path {
        self.symfs.as_deref().unwrap_or(Path::new("/"))
    }

    /// The places that stand for `/`: that of this machine, then those of live processes.
    pub fn roots(&self, users: &[Pid]) -> Vec<PathBuf> {
        let live = users
            .iter()
            .filter(|_| self.symfs.is_none())
            .map(|pid| format!("/proc/{}/root", pid.0).into());
        [self.root().to_owned()]
            .into_iter()
            .chain(live.filter(|root: &PathBuf| root.exists()))
            .collect()
    }

    /// A build's entry in perf's cache: a folder, or in old caches the file itself.
    pub fn cache_entry(&self, id: BuildId) -> Option<PathBuf> {
        let cache = match (&self.symfs, std::env::var_os("PERF_BUILDID_DIR")) {
            (Some(symfs), _) => symfs.join(".debug"),
            (None, Some(dir)) => dir.into(),
            (None, None) => std::env::home_dir()?.join(".debug"),
        };
        Some(cache.join(by_build_id(id)))
    }

    /// The file of that build among `candidates`, or in the folders that are indexed by build id.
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
            .filter_map(|path| open_image(&path));
        images.find(|image| image.build_id() == Some(id))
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

    pub fn find(&self, wanted: &Wanted) -> Found {
        let path = Path::new(OsStr::from_bytes(
            wanted.path.strip_suffix(b" (deleted)").unwrap_or(wanted.path),
        ));
        let roots = self.roots(wanted.users);
        let mut by_name: Vec<_> = roots.iter().map(|root| under(root, path)).collect();
        by_name.extend(
            roots
                .iter()
                .skip(1)
                .map(|root| root.with_file_name("exe"))
                .filter(|_| wanted.build_id.is_some()),
        );
        let mut found = Found::default();
        found.binary = match wanted.build_id {
            Some(id) => {
                let cached =
                    self.cache_entry(id).into_iter().flat_map(|entry| [entry.join("elf"), entry]);
                by_name.into_iter().chain(cached).enumerate().find_map(|(rank, path)| {
                    let image = open_image(&path)?;
                    found.saw_other_build |= rank == 0 && image.build_id() != Some(id);
                    (image.build_id() == Some(id)).then_some(image)
                })
            }
            None => {
                let is_same =
                    |path: &&PathBuf| path.metadata().ok().map(|file| file.ino()) == wanted.inode;
                let is_gone = wanted.path.ends_with(b" (deleted)");
                by_name
                    .iter()
                    .find(is_same)
                    .or(by_name.first().filter(|_| !is_gone))
                    .and_then(|path| open_image(path))
            }
        };
        if found.binary.as_ref().is_none_or(|binary| !binary.has_section(".debug_info")) {
            found.debug = self.debug_file(path, found.binary.as_ref(), wanted.build_id, &roots);
        }
        found
    }

    fn debug_file(
        &self,
        path: &Path,
        binary: Option<&Image>,
        id: Option<BuildId>,
        roots: &[PathBuf],
    ) -> Option<Image> {
        let id = id.or_else(|| binary?.build_id());
        let link = binary.and_then(|binary| binary.elf()?.gnu_debuglink().ok()?);
        let (folder, global) = (path.parent()?, Path::new("/usr/lib/debug"));
        let mut paths =
            vec![under(global, &path.with_added_extension("debug")), under(global, path)];
        paths.extend(id.map(|id| global.join(by_build_id(id) + ".debug")));
        if let Some(name) =
            link.and_then(|(name, _)| Path::new(OsStr::from_bytes(name)).file_name())
        {
            let folders = [folder.to_owned(), folder.join(".debug"), under(global, folder)];
            paths.extend(
                folders.map(|folder| folder.join(name)).into_iter().filter(|linked| linked != path),
            );
        }
        let candidates = roots.iter().flat_map(|root| paths.iter().map(|path| under(root, path)));
        match id {
            Some(id) => self.with_build_id(id, candidates),
            None => {
                let checksum = link?.1;
                candidates
                    .filter_map(|path| open_image(&path))
                    .find(|image| crc32fast::hash(image.bytes()) == checksum)
            }
        }
    }

    /// The map that a JIT compiler wrote. In a pid namespace it goes by the process's own pid.
    pub fn jit_map(&self, pid: Pid) -> Option<std::fs::File> {
        let status = std::fs::read(format!("/proc/{}/status", pid.0)).unwrap_or_default();
        let status = String::from_utf8_lossy(&status);
        let own_pid =
            status.lines().find_map(|line| line.strip_prefix("NStgid:")?.split_whitespace().last());
        let inside = own_pid
            .filter(|_| self.symfs.is_none())
            .map(|own| format!("/proc/{}/root/tmp/perf-{own}.map", pid.0).into());
        let outside = under(self.root(), Path::new(&format!("/tmp/perf-{}.map", pid.0)));
        // A link could make root print the lines of a file that its owner may not read.
        inside
            .into_iter()
            .chain([outside])
            .filter(|path: &PathBuf| !path.is_symlink())
            .find_map(|path| open_regular(&path).ok())
    }
}
