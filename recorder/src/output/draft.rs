//! The file that a recording goes to. It takes its name only once recording has really begun, so
//! a refusal or a failed start leaves what was there.

use std::fs::{self, File};
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{AtFlags, CWD, linkat};
use tempfile::TempPath;

use crate::host::procfs;
use crate::host::users::{is_trusted, sudo_group, sudo_user};

pub enum Destination {
    File(File),
    /// Takes perf's pipe mode, which needs no seeking.
    Pipe(File),
}

pub struct Draft {
    path: PathBuf,
    /// `None` for a device or a pipe.
    unnamed: Option<Unnamed>,
}

enum Unnamed {
    /// It vanishes if the recorder is killed.
    Nameless(File),
    /// For file systems that have no nameless files.
    Named(TempPath),
}

impl Unnamed {
    fn create(folder: &Path) -> io::Result<(Self, File)> {
        let nameless =
            File::options().write(true).mode(0o600).custom_flags(libc::O_TMPFILE).open(folder);
        if let Some(file) = nameless.ok().filter(|file| procfs::path_of(file).exists()) {
            return Ok((Self::Nameless(file.try_clone()?), file));
        }
        let named = tempfile::Builder::new().prefix(".recorder-").tempfile_in(folder);
        let (file, path) = named.map_err(|error| io::Error::from(error.kind()))?.into_parts();
        Ok((Self::Named(path), file))
    }

    /// Fails if the name is taken.
    fn name(self, path: &Path) -> io::Result<()> {
        match self {
            Self::Nameless(file) => {
                Ok(linkat(CWD, procfs::path_of(&file), CWD, path, AtFlags::SYMLINK_FOLLOW)?)
            }
            Self::Named(unnamed) => {
                unnamed.persist_noclobber(path).map_err(|failure| failure.error)
            }
        }
    }
}

impl Draft {
    /// Creates a private file beside `path`.
    pub fn prepare(path: &Path) -> Result<(Self, Destination)> {
        let shown = path.display();
        let in_place = |destination| Ok((Self { path: path.into(), unnamed: None }, destination));
        if is_stdout(path) {
            ensure!(
                !io::stdout().is_terminal(),
                "-o - writes binary data, and standard output is a terminal; pipe it somewhere"
            );
            return in_place(Destination::Pipe(io::stdout().as_fd().try_clone_to_owned()?.into()));
        }
        let cannot_write = || format!("cannot write {shown}; choose another place with -o");
        match path.symlink_metadata().map(|existing| existing.file_type()) {
            Ok(kind) if kind.is_symlink() => {
                bail!(
                    "{shown} is a symbolic link, which someone else could have planted; give -o the real path"
                )
            }
            Ok(kind) if kind.is_char_device() || kind.is_fifo() => {
                ensure!(
                    is_trusted(path.symlink_metadata()?.uid()),
                    "{shown} is another user's pipe or device; give -o one of your own"
                );
                let mut options = File::options();
                let stream =
                    options.write(true).custom_flags(libc::O_NOFOLLOW | libc::O_NOCTTY).open(path);
                return in_place(Destination::Pipe(stream.with_context(cannot_write)?));
            }
            Ok(kind) if !kind.is_file() => {
                bail!("{shown} is not a regular file; give -o a file name")
            }
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                return Err(error).with_context(cannot_write);
            }
            _ => {}
        }
        if path.file_name().is_none() || path.as_os_str().as_encoded_bytes().ends_with(b"/") {
            bail!("`{shown}` is not a file name; give -o one");
        }
        if path.exists() && previous(path).symlink_metadata().is_ok_and(|old| old.is_dir()) {
            bail!(
                "cannot keep the previous recording: {} is a folder; move it",
                previous(path).display()
            );
        }
        let folder =
            path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
        // In a folder like /tmp, only its owner can move a file out of the way.
        let is_sticky = folder.metadata().is_ok_and(|folder| folder.mode() & libc::S_ISVTX != 0);
        let user = rustix::process::geteuid();
        let is_foreign =
            |path: &Path| path.symlink_metadata().is_ok_and(|file| file.uid() != user.as_raw());
        if is_sticky
            && !user.is_root()
            && is_foreign(folder)
            && path.exists()
            && (is_foreign(path) || is_foreign(&previous(path)))
        {
            bail!("{shown}, or its .old, belongs to another user; choose another name with -o");
        }
        let (unnamed, file) = Unnamed::create(folder).with_context(cannot_write)?;
        give_to_invoking_user(&file);
        Ok((Self { path: path.into(), unnamed: Some(unnamed) }, Destination::File(file)))
    }

    /// The same, for what is no recording.
    pub fn prepare_plain(path: &Path) -> Result<(Self, File)> {
        let (draft, Destination::File(file) | Destination::Pipe(file)) = Self::prepare(path)?;
        Ok((draft, file))
    }

    /// For another name in the same folder.
    pub fn renamed(self, path: PathBuf) -> Self {
        Self { path, ..self }
    }

    /// Gives the file its name. What had the name is gone, and only once this has it.
    pub fn replace(self) -> Result<()> {
        let Some(unnamed) = self.unnamed else { return Ok(()) };
        let interim = self.path.with_added_extension(format!("{}.new", std::process::id()));
        let named = unnamed.name(&interim).and_then(|()| fs::rename(&interim, &self.path));
        named.with_context(|| format!("cannot replace {}", self.path.display()))
    }

    /// Gives the file its name. What had the name becomes `NAME.old`.
    pub fn publish(self) -> Result<()> {
        let Some(unnamed) = self.unnamed else { return Ok(()) };
        let shown = self.path.display();
        let cleared = match self.path.symlink_metadata().map(|existing| existing.len()) {
            Ok(0) => fs::remove_file(&self.path),
            Ok(_) => fs::rename(&self.path, previous(&self.path)),
            Err(_) => Ok(()),
        };
        cleared.with_context(|| {
            format!("cannot rename {shown} to {shown}.old; choose another name with -o")
        })?;
        unnamed.name(&self.path).with_context(|| format!("cannot create {shown}"))
    }
}

pub fn is_stdout(path: &Path) -> bool {
    path == Path::new("-")
}

fn previous(path: &Path) -> PathBuf {
    path.with_added_extension("old")
}

/// Under sudo, the user who asked for the file must be able to read it.
pub fn give_to_invoking_user(file: &File) {
    if let Some(user) = sudo_user().filter(|_| rustix::process::geteuid().is_root())
        && let Err(error) = fchown(file, Some(user), sudo_group())
    {
        log::warn!("the output stays root's ({error}); read it with sudo");
    }
}
