//! The file that a recording goes to. It takes its name only once recording has really begun, so
//! a refusal or a failed start leaves what was there.

use std::fs::{self, File};
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempPath;

pub enum Destination {
    File(File),
    /// Takes perf's pipe mode, which needs no seeking.
    Pipe(File),
}

pub struct Output {
    path: PathBuf,
    /// The name that the file has until it is published. `None` for a device or a pipe.
    draft: Option<TempPath>,
}

impl Output {
    /// Creates a private file beside `path`.
    pub fn prepare(path: &Path) -> Result<(Self, Destination)> {
        let shown = path.display();
        let in_place = |destination| Ok((Self { path: path.into(), draft: None }, destination));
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
        let draft = tempfile::Builder::new().prefix(".recorder-").tempfile_in(folder);
        let (file, draft) = draft
            .map_err(|error| io::Error::from(error.kind()))
            .with_context(cannot_write)?
            .into_parts();
        give_to_invoking_user(&file);
        Ok((Self { path: path.into(), draft: Some(draft) }, Destination::File(file)))
    }

    /// Gives the file its name. What had the name becomes `NAME.old`.
    pub fn publish(self) -> Result<()> {
        let Some(draft) = self.draft else { return Ok(()) };
        let shown = self.path.display();
        if self.path.symlink_metadata().is_ok_and(|existing| existing.len() > 0) {
            fs::rename(&self.path, previous(&self.path)).with_context(|| {
                format!("cannot rename {shown} to {shown}.old; choose another name with -o")
            })?;
        }
        draft
            .persist(&self.path)
            .map_err(|failure| failure.error)
            .with_context(|| format!("cannot create {shown}"))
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
    let id = |name| std::env::var(name).ok()?.parse().ok();
    if let Some(user) = id("SUDO_UID").filter(|_| rustix::process::geteuid().is_root())
        && let Err(error) = fchown(file, Some(user), id("SUDO_GID"))
    {
        log::warn!("the output stays root's ({error}); read it with sudo");
    }
}
