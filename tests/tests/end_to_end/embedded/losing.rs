//! The ways in which a binary is lost before its samples are read, or even drained.

use recorder_tests::sandbox;
use recorder_tests::sandbox::Sandbox;

use super::{FAULTS, RUN, embedded_samples_of, shell};

/// Records `script`, which runs `app` and then loses its binary, and checks that the samples still
/// have symbols. Tries that with a build id, without one, and with a filter.
#[track_caller]
fn assert_named_after(script: &str) {
    let sandbox = sandbox!();
    for (strip, filter) in
        [("", ""), ("-R .note.gnu.build-id", ""), ("", "--filter 'sym == touch_wanted'")]
    {
        shell(
            &sandbox,
            &format!("rm -rf app box; mkdir box; objcopy {strip} bin/faults app; sleep 0.02"),
        );
        std::fs::write(sandbox.path("job"), script).unwrap();
        sandbox.record(&format!("{FAULTS} -m 1024 {filter} -- sh -e job"));
        assert_eq!(
            embedded_samples_of(&sandbox, "perf.data", "touch_wanted"),
            100,
            "{strip} {filter}"
        );
        assert_eq!(sandbox.stats().only_event().undecided, 0);
    }
}

#[test]
fn deleted() {
    assert_named_after(&format!("{RUN}; rm app"));
}

#[test]
fn overwritten_in_place() {
    assert_named_after(&format!("{RUN}; cp bin/stacks app"));
}

#[test]
fn on_a_file_system_that_is_then_unmounted() {
    let inside =
        format!("mount -t tmpfs none box; cp app box; sleep 0.02; (cd box; {RUN}); umount box");
    assert_named_after(&format!("unshare --mount sh -ec '{inside}'"));
}

#[test]
fn in_a_container_that_ends() {
    let inside = format!("mount -t tmpfs none box; mv app box; sleep 0.02; cd box; exec {RUN}");
    assert_named_after(&format!("unshare --mount sh -ec '{inside}'"));
}

#[test]
fn rebuilt_without_a_build_id_between_two_runs() {
    let sandbox = sandbox!();
    let builds = "objcopy -R .note.gnu.build-id bin/faults first
        objcopy --redefine-sym touch_wanted=touch_second first second";
    shell(&sandbox, builds);
    let runs = ["first", "second"].map(|build| format!("cp {build} app; sleep 0.02; {RUN}"));
    sandbox.record(&format!("{FAULTS} -m 1024 -- sh -c '{}'", runs.join("; ")));
    let named = ["touch_wanted", "touch_second"]
        .map(|name| embedded_samples_of(&sandbox, "perf.data", name));
    assert_eq!(named, [100, 100]);
}

/// Records a scene of the `losses` workload. recorder attaches after the scene's set-up, and then
/// the shell command `meanwhile` runs. The faults come just before the process exits.
fn record_scene(sandbox: &Sandbox, user: &str, scene: &str, meanwhile: &str) {
    let mut workload = sandbox.spawn(&format!("{user} ./losses {scene}"));
    workload.read_line();
    let flags = format!("{FAULTS} -p {} -- sh -c 'echo; cat'", workload.pid());
    let mut recorder = sandbox.spawn(&format!("{user} recorder record {flags}"));
    recorder.read_line();
    shell(sandbox, meanwhile);
    workload.finish().succeeds();
    recorder.finish().succeeds();
}

#[test]
fn a_library_that_is_deleted_or_never_had_a_name() {
    let sandbox = sandbox!();
    for scene in ["unlink", "memfd"] {
        shell(&sandbox, "cp bin/losses .; cp bin/liblost library");
        // The pipeline sweeps the machine for unused binaries several times before the first
        // sample.
        record_scene(&sandbox, "", &format!("{scene} ./library"), "sleep 2.5");
        assert_eq!(embedded_samples_of(&sandbox, "perf.data", "in_library"), 100, "{scene}");
    }
}

#[test]
fn an_ordinary_user_reaches_a_memfd_and_a_program_that_was_upgraded() {
    let sandbox = sandbox!();
    let user = sandbox.as_user(&[]);
    for (scene, function) in [("memfd ./library", "in_library"), ("moved", "moved")] {
        shell(&sandbox, "rm -f perf.data; install bin/losses .; install bin/liblost library");
        record_scene(&sandbox, &user, scene, "install bin/spin losses");
        assert_eq!(embedded_samples_of(&sandbox, "perf.data", function), 100, "{scene}");
    }
}

#[test]
fn text_that_is_moved_to_anonymous_memory_keeps_its_names() {
    let sandbox = sandbox!();
    for flags in ["", "-d", "-N", "--filter 'sym == moved'"] {
        sandbox.record(&format!("{FAULTS} {flags} -- losses moved"));
        assert!(sandbox.functions().contains(&("moved".into(), 100)), "{flags}");
    }
    assert_eq!(embedded_samples_of(&sandbox, "perf.data", "moved"), 100);
}
