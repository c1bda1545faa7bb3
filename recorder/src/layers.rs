//! Tests that each module imports only from the modules below it in the table in
//! `docs/architecture.md`.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

/// The modules that are not in the table. `TOP` is above all of its modules, and `BOTTOM` below
/// them.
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
/// The module that makes records for tests, which every layer may import.
const FOR_TESTS: &str = "synthetic";

fn source() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

/// All modules, from the top layer down.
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
        Err(_) if path.extension().is_some_and(|it| it == "rs") => vec![path.into()],
        Err(_) => Vec::new(),
    }
}

/// The top-level modules that `code` refers to by `crate::` paths, outside its comments.
fn modules_imported(code: &str) -> BTreeSet<String> {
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
    let order = documented_order();
    let mut violations = Vec::new();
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
        // A long enough chain of `super::` also reaches the crate's root, and would escape this
        // test.
        let depth = relative.iter().count() - usize::from(relative.ends_with("mod.rs"));
        let product = code.split("#[cfg(test)]\nmod tests {").next().unwrap();
        assert!(!product.contains(&"super::".repeat(depth)), "{relative:?} hides an import");
        for other in modules_imported(&code) {
            if other != FOR_TESTS && rank(&other).is_none_or(|rank| rank < own) {
                violations.push(format!("{} imports {other}", relative.display()));
            }
        }
    }
    assert!(violations.is_empty(), "{violations:#?}");
}

#[test]
fn every_way_to_write_an_import_is_seen() {
    let code = "use crate::a::B;\nuse crate::{c, d::E};\n// crate::f\nfn g() { crate::h::i() }";
    assert_eq!(Vec::from_iter(modules_imported(code)), ["a", "c", "d", "h"]);
}
