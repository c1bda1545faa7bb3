//! Creates output files. A file is written without a name at first, and is linked to its path only
//! once the command has started or the output is complete. So a refusal or a failed start leaves an
//! existing file as it was.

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

/// The open file or stream that records are written to.
pub enum Destination {
    File(File),
    /// Written in perf's pipe mode, which needs no seeking.
    Pipe(File),
}

/// An output file that is not at its path yet. Dropping the draft discards the file.
pub struct Draft {
    path: PathBuf,
    /// `None` for a device or a pipe.
    temp_file: Option<TempFile>,
}

enum TempFile {
    /// An `O_TMPFILE` file, which vanishes if the recorder is killed.
    Anonymous(File),
    /// A hidden file, for when `O_TMPFILE` is not supported or /proc cannot be used to link it.
    Named(TempPath),
}

impl TempFile {
    fn create(directory: &Path) -> io::Result<(Self, File)> {
        let anonymous =
            File::options().write(true).mode(0o600).custom_flags(libc::O_TMPFILE).open(directory);
        if let Some(file) = anonymous.ok().filter(|file| procfs::path_of(file).exists()) {
            return Ok((Self::Anonymous(file.try_clone()?), file));
        }
        let named = tempfile::Builder::new().prefix(".recorder-").tempfile_in(directory);
        let (file, path) = named.map_err(|error| io::Error::from(error.kind()))?.into_parts();
        Ok((Self::Named(path), file))
    }

    /// Puts the file at `path`. Fails if something is there already.
    fn link_to(self, path: &Path) -> io::Result<()> {
        match self {
            Self::Anonymous(file) => {
                Ok(linkat(CWD, procfs::path_of(&file), CWD, path, AtFlags::SYMLINK_FOLLOW)?)
            }
            Self::Named(temp_file) => {
                temp_file.persist_noclobber(path).map_err(|failure| failure.error)
            }
        }
    }
}

impl Draft {
    /// Creates a temporary file with mode 0600 in the directory of `path`. If `path` is `-`, a pipe
    /// or a character device, opens that instead.
    pub fn prepare(path: &Path) -> Result<(Self, Destination)> {
        let shown = path.display();
        let in_place = |destination| Ok((Self { path: path.into(), temp_file: None }, destination));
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
        if path.exists() && old_path(path).symlink_metadata().is_ok_and(|old| old.is_dir()) {
            bail!(
                "cannot keep the previous recording: {} is a folder; move it",
                old_path(path).display()
            );
        }
        let directory =
            path.parent().filter(|directory| *directory != Path::new("")).unwrap_or(Path::new("."));
        // In a sticky directory such as /tmp, only root and the owner of a file or of the directory
        // can rename the file.
        let is_sticky =
            directory.metadata().is_ok_and(|directory| directory.mode() & libc::S_ISVTX != 0);
        let user = rustix::process::geteuid();
        let is_foreign =
            |path: &Path| path.symlink_metadata().is_ok_and(|file| file.uid() != user.as_raw());
        if is_sticky
            && !user.is_root()
            && is_foreign(directory)
            && path.exists()
            && (is_foreign(path) || is_foreign(&old_path(path)))
        {
            bail!("{shown}, or its .old, belongs to another user; choose another name with -o");
        }
        let (temp_file, file) = TempFile::create(directory).with_context(cannot_write)?;
        give_to_invoking_user(&file);
        Ok((Self { path: path.into(), temp_file: Some(temp_file) }, Destination::File(file)))
    }

    /// Like [`Self::prepare`], for output that is not a recording, such as a flame graph.
    pub fn prepare_plain(path: &Path) -> Result<(Self, File)> {
        let (draft, Destination::File(file) | Destination::Pipe(file)) = Self::prepare(path)?;
        Ok((draft, file))
    }

    /// Changes the path that the file will get. It must be in the same directory.
    pub fn renamed(self, path: PathBuf) -> Self {
        Self { path, ..self }
    }

    /// Puts the file at its path, atomically replacing any file that is there.
    pub fn replace(self) -> Result<()> {
        let Some(temp_file) = self.temp_file else { return Ok(()) };
        let interim = self.path.with_added_extension(format!("{}.new", std::process::id()));
        let rename =
            |()| fs::rename(&interim, &self.path).inspect_err(|_| _ = fs::remove_file(&interim));
        let named = temp_file.link_to(&interim).and_then(rename);
        named.with_context(|| format!("cannot replace {}", self.path.display()))
    }

    /// Puts the file at its path. A file that is there is renamed to `PATH.old`, or removed if it
    /// is empty.
    pub fn publish(self) -> Result<()> {
        let Some(temp_file) = self.temp_file else { return Ok(()) };
        let shown = self.path.display();
        let cleared = match self.path.symlink_metadata().map(|existing| existing.len()) {
            Ok(0) => fs::remove_file(&self.path),
            Ok(_) => fs::rename(&self.path, old_path(&self.path)),
            Err(_) => Ok(()),
        };
        cleared.with_context(|| {
            format!("cannot rename {shown} to {shown}.old; choose another name with -o")
        })?;
        temp_file.link_to(&self.path).with_context(|| format!("cannot create {shown}"))
    }
}

pub fn is_stdout(path: &Path) -> bool {
    path == Path::new("-")
}

fn old_path(path: &Path) -> PathBuf {
    path.with_added_extension("old")
}

/// Under sudo, the user who asked for the file must be able to read it.
pub fn give_to_invoking_user(file: &File) {
    if let Some(user) = sudo_user()
        && rustix::process::geteuid().is_root()
        && let Err(error) = fchown(file, Some(user), sudo_group())
    {
        log::warn!("the output stays root's ({error}); read it with sudo");
    }
}
