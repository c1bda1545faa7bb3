//! `recorder buildid-list`: prints the build ids of a recording, a binary or the running kernel.

use std::io::Write;

use anyhow::{Context, Result};

use super::input::{InputArgs, ReadResult, SelectArgs, SymbolArgs, stdout};
use crate::host::running_kernel;
use crate::symbols::image::{Image, open_regular};
use crate::views::build_ids::BuildIds;

#[derive(clap::Args)]
pub struct Args {
    /// Only the binaries that samples or their stacks fell in
    #[arg(short = 'H', long)]
    with_hits: bool,
    /// Print the running kernel's build id instead
    #[arg(short, long, conflicts_with_all = ["with_hits", "input"])]
    kernel: bool,
    #[command(flatten)]
    input: InputArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let mut out = stdout()?;
    let image = args.input.input.as_ref().and_then(|path| Image::new(&open_regular(path).ok()?));
    if args.kernel {
        let id = running_kernel::build_id()
            .context("/sys/kernel/notes gives no build id; mount sysfs")?;
        writeln!(out, "{id}")?;
    } else if let Some(binary) = image.filter(|image| image.elf().is_some()) {
        let id =
            binary.build_id().context("the binary has no build id; link it with --build-id")?;
        writeln!(out, "{id}")?;
    } else {
        let select = SelectArgs::default();
        let sources = SymbolArgs::default();
        let ReadResult { consumer, machine, header, .. } =
            select.read(&args.input, &sources, BuildIds::default(), true)?;
        consumer.write(&mut out, &header, &machine, args.with_hits)?;
    }
    Ok(out.flush()?)
}
