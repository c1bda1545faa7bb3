//! Tests of the event parser, with a simulated sysfs.

use std::fs;

use super::*;

/// The sysfs of a machine with two types of core.
fn hybrid_machine() -> (tempfile::TempDir, Pmus) {
    let dir = tempfile::tempdir().unwrap();
    let files = [
        ("cpu_atom/type", "10"),
        ("cpu_atom/cpus", "4-7"),
        ("cpu_core/type", "4"),
        ("cpu_core/cpus", "0-3"),
        ("cpu_core/format/event", "config:0-7,32-35"),
        ("cpu_core/format/umask", "config:8-15"),
        ("cpu_core/format/inv", "config:23"),
        ("cpu_core/format/ldlat", "config1:0-15"),
        ("cpu_core/events/mem-loads", "event=0xcd,umask=0x1,ldlat=3"),
        ("cpu_core/events/tuned", "event=1,ldlat=?"),
    ];
    for (path, text) in files {
        let path = dir.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    }
    let pmus = Pmus { root: dir.path().into() };
    (dir, pmus)
}

fn plain(text: &str) -> Result<Vec<Group>> {
    parse(text, &Pmus { root: "/nonexistent".into() })
}

fn one(text: &str) -> Spec {
    plain(text).unwrap().remove(0).remove(0)
}

#[test]
fn generic_events_have_the_kernels_numbers() {
    let cases = [
        ("cycles", 0, 0),
        ("branch-misses", 0, 5),
        ("faults", 1, 2),
        ("L1-dcache-load-misses", 3, 0x1_0000),
        ("LLC-stores", 3, 0x102),
        ("dtlb-prefetch-misses", 3, 0x1_0203),
        ("branch-load-misses", 3, 0x1_0005),
        ("r1a8", 4, 0x1a8),
    ];
    for (name, kind, config) in cases {
        let attr = one(name).attr;
        assert_eq!((attr.kind, attr.config), (kind, config), "{name}");
    }
}

#[test]
fn lists_groups_and_modifiers() {
    let groups = plain("mem:0x1000/8:w:u, {cycles:pp,faults/period=7,name=f/}:k,cs").unwrap();
    assert_eq!(groups.iter().map(Vec::len).collect::<Vec<_>>(), [1, 2, 1]);
    let watch = groups[0][0].attr;
    assert_eq!((watch.breakpoint_type, watch.config1, watch.config2), (2, 0x1000, 8));
    assert_eq!(watch.flags, Flags::EXCLUDE_KERNEL | Flags::EXCLUDE_HV);
    let [cycles, faults] = &groups[1][..] else { panic!() };
    assert!(cycles.attr.precision() == 2 && cycles.attr.has(Flags::EXCLUDE_USER));
    assert_eq!((faults.name.as_str(), faults.rate), ("f", Some(Rate::Period(7))));
}

#[test]
fn sysfs_terms_fill_their_bits() {
    let (_dir, pmus) = hybrid_machine();
    let attr = |text| parse(text, &pmus).map(|groups| groups[0][0].attr);
    assert_eq!(attr("cpu_core/event=0x1c2,umask=3,inv/u").unwrap().config, 0x1_0080_03c2);
    let loads = attr("cpu_core/ldlat=30,mem-loads/P").unwrap();
    assert_eq!((loads.kind, loads.config, loads.config1, loads.precision()), (4, 0x1cd, 30, 3));
    assert_eq!(attr("mem-loads").unwrap().config1, 3);
    assert_eq!(attr("cpu_core/tuned,ldlat=9/").unwrap().config1, 9);
    for bad in ["cpu_core/umask=0x100/", "cpu_core/tuned/", "cpu_core/nope=1/", "cpu_core/event=1"]
    {
        assert!(attr(bad).is_err(), "{bad}");
    }
}

#[test]
fn hybrid_machines_get_one_event_per_core_type() {
    let (_dir, pmus) = hybrid_machine();
    let summary = |text| -> Vec<_> {
        let specs = parse(text, &pmus).unwrap().concat().into_iter();
        specs
            .map(|spec| format!("{} {:x} {}", spec.name, spec.attr.config, spec.cpus.unwrap()))
            .collect()
    };
    assert_eq!(
        summary("cycles:P"),
        ["cpu_atom/cycles/P a00000000 4-7", "cpu_core/cycles/P 400000000 0-3"]
    );
    assert_eq!(
        summary("{instructions,faults}"),
        [
            "cpu_atom/instructions/ a00000001 4-7",
            "faults 2 4-7",
            "cpu_core/instructions/ 400000001 0-3",
            "faults 2 0-3"
        ]
    );
}

#[test]
fn errors_say_what_is_wrong() {
    let error = |text| format!("{:#}", plain(text).unwrap_err());
    assert!(error("page-fautls").contains("did you mean `page-faults`"));
    assert!(error("cycles:S").contains("modifier `S`"));
    for bad in [
        "",
        "cycles,",
        "{cycles",
        "{{cycles}}",
        "{}",
        "cycles:pppp",
        "mem:x",
        "mem:1/9",
        "mem:1:wx",
        "cs/period=0/",
    ] {
        assert!(plain(bad).is_err(), "{bad}");
    }
}

#[test]
fn a_probe_keeps_its_slashes_and_commas() {
    let names =
        ["uprobe:/opt/a/b:ns::f<int, char>(int, long)", "sdt_a:b", "cpu-clock/period=5,name=x/"];
    assert_eq!(split_list(&names.join(", ")), names);
}
