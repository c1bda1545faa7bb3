//! `recorder sampler`: writes the library that samples allocations.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use log::info;

use crate::output::is_stdout;
use crate::source::SAMPLER;

pub const EXAMPLES: &str = "\
A process that preloads the library can be recorded with --heap -p at any time. Until then it costs next to nothing.

Examples:
  recorder sampler -o /usr/local/lib/librecorder-sampler.so
  LD_PRELOAD=/usr/local/lib/librecorder-sampler.so ./server";

#[derive(clap::Args)]
pub struct Args {
    /// The file to write
    #[arg(short, long, value_name = "FILE", default_value = "librecorder-sampler.so")]
    output: PathBuf,
    /// What `record` runs beside a command that preloads the sampler.
    #[arg(long, hide = true)]
    remove_when_unused: bool,
}

pub fn run(Args { output, remove_when_unused }: &Args) -> Result<()> {
    if *remove_when_unused {
        return crate::record::remove_when_unused(output);
    }
    ensure!(!is_stdout(output), "the sampler is loaded from a file; give -o its path");
    // A running process may have the old file mapped, so that is replaced and not overwritten.
    let write = || {
        let folder = std::path::absolute(output)?.with_file_name("");
        let mut draft = tempfile::NamedTempFile::new_in(folder)?;
        draft.write_all(SAMPLER)?;
        draft.as_file().set_permissions(std::fs::Permissions::from_mode(0o755))?;
        draft.persist(output).map_err(|it| it.error).and_then(|_| output.canonicalize())
    };
    ensure!(
        output.metadata().map_or(true, |it| it.is_file()),
        "{} is no ordinary file; give -o a file's name",
        output.display()
    );
    let path =
        write().with_context(|| format!("cannot write {}; check its folder", output.display()))?;
    info!("wrote {0}; start a program with LD_PRELOAD={0}", path.display());
    Ok(())
}
