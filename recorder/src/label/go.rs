//! The way from a Go thread to the pprof labels of its goroutine: `g.m.curg.labels`, as Go's own
//! profiler takes it.

use anyhow::{Context, Result};
use object::{Object, ObjectSection};
use recorder_common::kernel::Architecture;
use recorder_common::labels::path::{Path, Recipe, form, start};

use super::compile::path_to;
use crate::symbols::variables::Variables;

/// The offset of `m` in `g`, which Go's assembly code knows.
const THREAD: u64 = 48;
/// The register that holds `g` on aarch64.
const G_REGISTER: u8 = 28;
/// From this minor version on, the labels are a slice and not a map.
const FIRST_WITH_SLICE: u32 = 24;

/// For a binary without DWARF: the offsets of `curg` in `m` and of `labels` in `g`.
fn offsets_in(minor_version: u32) -> Option<[u64; 2]> {
    Some(match minor_version {
        18..=20 => [192, 360],
        21 | 22 => [192, 344],
        23 | 24 => [192, 352],
        25 => [184, 344],
        26 => [184, 352],
        _ => return None,
    })
}

/// From Go 1.18 on, the version is the first text in this section.
fn minor_version(variables: &Variables) -> Option<u32> {
    let elf = variables.binary.elf()?;
    let info = elf.section_by_name(".go.buildinfo")?.data().ok()?.get(32..)?;
    let after = &info[memchr::memmem::find(&info[..info.len().min(64)], b"go1.")? + 4..];
    let digits = after.iter().take_while(|byte| byte.is_ascii_digit()).count();
    str::from_utf8(&after[..digits]).ok()?.parse().ok()
}

fn offsets_by_types(variables: &Variables) -> Option<[u64; 2]> {
    let types = variables.types()?;
    let offset = |of: &str, name| {
        let members = types.members(types.named(of.as_bytes())?);
        Some(members.iter().find(|member| member.name == name)?.bit_offset / 8)
    };
    Some([offset("runtime.m", "curg")?, offset("runtime.g", "labels")?])
}

/// `None` unless the binary is a Go program.
pub fn recipe(variables: &Variables) -> Result<Option<Recipe>> {
    if !variables.binary.is_go() {
        return Ok(None);
    }
    let version = minor_version(variables).context("its Go is older than 1.18; rebuild it")?;
    let [goroutine, labels] = offsets_in(version).or_else(|| offsets_by_types(variables)).with_context(|| {
        format!("Go 1.{version} is too new to be read without debug information; build without -w and -s")
    })?;
    let mut loads = vec![THREAD, goroutine, labels];
    let mut path = Path { start: start::REGISTER, register: G_REGISTER, ..Path::default() };
    // On x86-64, assembly code and C use the register for other things, but `g` is also thread-local.
    if Architecture::NATIVE == Architecture::X86_64 {
        path = match variables.find("runtime.tlsg")?.filter(|_| variables.thread_block().is_some())
        {
            Some(variable) => path_to(&variable, variables)?,
            None => Path { start: start::THREAD_POINTER, addend: -8i64 as u64, ..Path::default() },
        };
        loads.insert(0, std::mem::take(&mut path.addend));
    }
    path.offsets[..loads.len()].copy_from_slice(&loads);
    let value = Path { loads: loads.len() as u8, last_bytes: 8, ..path };
    let form = if version < FIRST_WITH_SLICE { form::GO_MAP } else { form::GO_SLICE };
    Ok(Some(Recipe { value, form, ..Recipe::default() }))
}
