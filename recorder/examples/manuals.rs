//! Writes the man pages and the shell completions into a `share` folder, for `cargo xtask dist`.

use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result};
use clap::Command;
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};

const COMPLETIONS: [(Shell, &str, &str); 3] = [
    (Shell::Bash, "bash-completion/completions", "recorder"),
    (Shell::Zsh, "zsh/vendor-completions", "_recorder"),
    (Shell::Fish, "fish/vendor_completions.d", "recorder.fish"),
];

/// The examples get a section of their own, whose lines are not filled.
fn man_page(command: &Command) -> Result<Vec<u8>> {
    let (mut page, mut roff) = (Vec::new(), Roff::new());
    let source = concat!("recorder ", env!("CARGO_PKG_VERSION"));
    Man::new(command.clone().after_help(None)).source(source).render(&mut page)?;
    let closing = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    let (notes, examples) = closing.split_once("Examples:\n").unwrap_or((&closing, ""));
    if !notes.is_empty() {
        roff.control("SH", ["NOTES"]).text([roman(notes.trim())]);
    }
    if !examples.is_empty() {
        roff.control("SH", ["EXAMPLES"]).control("nf", []);
        for line in examples.lines() {
            roff.text([roman(line.trim())]);
        }
        roff.control("fi", []);
    }
    roff.to_writer(&mut page)?;
    Ok(page)
}

fn main() -> Result<()> {
    let share = PathBuf::from(env::args_os().nth(1).context("usage: manuals FOLDER")?);
    let write = |folder: &str, name: &str, contents: Vec<u8>| {
        fs::create_dir_all(share.join(folder))?;
        fs::write(share.join(folder).join(name), contents)
    };
    for (shell, folder, name) in COMPLETIONS {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut recorder::command(), "recorder", &mut script);
        write(folder, name, script)?;
    }
    let mut root = recorder::command().disable_help_subcommand(true);
    root.build();
    for command in root.get_subcommands().chain([&root]) {
        let name = command.get_display_name().unwrap_or(command.get_name());
        write("man/man1", &format!("{name}.1"), man_page(command)?)?;
    }
    Ok(())
}
