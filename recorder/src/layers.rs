//! Holds the code to the order of modules that `docs/architecture.md` gives.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

/// The modules that lie outside the table: above all of it, and below.
const TOP: [&str; 4] = ["main", "lib", "layers", "fuzz"];
const BOTTOM: [&str; 9] = [
    "calendar",
    "mapped",
    "messages",
    "near_misses",
    "registers",
    "glob",
    "quantity",
    "text",
    "text_file",
];
/// It makes records for the tests of every layer.
const FOR_TESTS: &str = "synthetic";

fn source() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

/// From the top down.
fn documented_order() -> Vec<String> {
    let page = fs::read_to_string(source().join("../../docs/architecture.md")).unwrap();
    let section = page.split("\n## ").find(|section| section.starts_with("Modules")).unwrap();
    let rows = section.lines().filter_map(|line| line.strip_prefix("| `")?.split_once('`'));
    let table = rows.map(|(name, _)| name);
    TOP.into_iter().chain(table).chain(BOTTOM).map(str::to_owned).collect()
}

fn files_under(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| files_under(&entry.unwrap().path())).collect(),
        Err(_) => {
            Vec::from_iter(path.extension().is_some_and(|it| it == "rs").then(|| path.into()))
        }
    }
}

/// The top-level modules that some code names, outside its comments.
fn modules_named(code: &str) -> BTreeSet<String> {
    let lines: Vec<_> = code.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
    let first_word = |text: &str| {
        text.trim_start()
            .chars()
            .take_while(|&c| c.is_alphanumeric() || c == '_')
            .collect::<String>()
    };
    let mut named = BTreeSet::new();
    let code = lines.join("\n");
    let pieces: Vec<_> = code.split("crate::").collect();
    for [before, path] in pieces.array_windows() {
        if before.ends_with(|c: char| c.is_alphanumeric() || c == '_') {
            continue;
        }
        match path.strip_prefix('{').and_then(|list| list.split_once('}')) {
            Some((list, _)) => named.extend(list.split(',').map(first_word)),
            None => named.extend([first_word(path)]),
        }
    }
    named.retain(|name| !name.is_empty());
    named
}

#[test]
fn imports_run_one_way() {
    let (order, mut faults) = (documented_order(), Vec::new());
    let rank = |module: &str| order.iter().position(|known| known == module);
    for file in files_under(&source()) {
        let relative = file.strip_prefix(source()).unwrap();
        let module =
            Path::new(relative.iter().next().unwrap()).file_stem().unwrap().to_str().unwrap();
        if TOP.contains(&module) || module == FOR_TESTS {
            continue;
        }
        let own = rank(module).unwrap_or_else(|| panic!("docs/architecture.md lacks `{module}`"));
        let code = fs::read_to_string(&file).unwrap();
        // Enough of these lead to the root too.
        let depth = relative.iter().count() - usize::from(relative.ends_with("mod.rs"));
        let product = code.split("#[cfg(test)]\nmod tests {").next().unwrap();
        assert!(!product.contains(&"super::".repeat(depth)), "{relative:?} hides an import");
        for other in modules_named(&code) {
            if other != FOR_TESTS && rank(&other).is_none_or(|rank| rank < own) {
                faults.push(format!("{} imports {other}", relative.display()));
            }
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn every_way_to_write_an_import_is_seen() {
    let code = "use crate::a::B;\nuse crate::{c, d::E};\n// crate::f\nfn g() { crate::h::i() }";
    assert_eq!(Vec::from_iter(modules_named(code)), ["a", "c", "d", "h"]);
}
