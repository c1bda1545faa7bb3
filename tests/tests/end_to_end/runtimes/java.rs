//! Java, with no flag, signal or restart.

use std::collections::BTreeMap;

use recorder_tests::agent::Agent;
use recorder_tests::sandbox;
use recorder_tests::sandbox::AS_USER;

use super::*;

const SOURCE: &str = include_str!("../../../programs/Rounds.java");

/// Copies the program in, and returns each JVM with a flag that keeps it from writing to /tmp.
pub fn javas(sandbox: &Sandbox) -> Vec<String> {
    let Some(class) = std::env::var_os("RECORDER_JAVA_CLASS") else {
        host::skip("needs the Java workload: run `cargo xtask test`");
        return Vec::new();
    };
    fs::copy(class, sandbox.path("Rounds.class")).unwrap();
    versions(sandbox, "java", "openjdk", "lib/jvm/bin/java")
        .into_iter()
        .map(|it| it + " -XX:-UsePerfData")
        .collect()
}

#[test]
fn methods_get_their_shares_and_whole_stacks() {
    let sandbox = sandbox!(Paired);
    for java in javas(&sandbox) {
        // Under emulation, each inlined copy of the loop would have a speed of its own.
        let one_copy =
            "-XX:CompileCommand=quiet -XX:CompileCommand=dontinline,Rounds::burn Rounds quick";
        let scene = if host::is_emulated() { one_copy } else { "Rounds" };
        let process = start(&sandbox, &format!("{java} {scene}"));
        let stacks = assert_rounds(&sandbox, process.pid(), SOURCE, &java);
        let nested = [
            "JavaMain",
            "void Rounds.main(java.lang.String[])",
            "void Rounds.serve()",
            "void Rounds.burn(long)",
        ];
        assert!(stacks.under(&nested) > 0.9 * stacks.under(&[]), "{java}");
        assert!(!process.thread_status("Name").contains(&"Attach Listener".into()));
    }
}

#[test]
fn so_do_they_in_each_tier_through_deoptimisation_and_in_virtual_threads() {
    let sandbox = sandbox!(Paired);
    for java in javas(&sandbox) {
        let mut scenes = vec![
            "-XX:-Inline Rounds upheaval",
            "-XX:TieredStopAtLevel=1 Rounds",
            "-XX:CompileCommand=quiet -XX:CompileCommand=exclude,Rounds::* -XX:+UseSerialGC Rounds quick",
        ];
        scenes.extend((!java.starts_with("java ")).then_some("Rounds virtual"));
        for scene in scenes {
            let process = start(&sandbox, &format!("{java} {scene}"));
            assert_rounds(&sandbox, process.pid(), SOURCE, &format!("{java} {scene}"));
        }
    }
}

#[test]
fn another_users_jvm_in_a_container_that_forbids_attaching_is_read() {
    let sandbox = sandbox!(Paired);
    let Some(java) = javas(&sandbox).into_iter().next() else { return };
    let script = "cp Rounds.class /mnt; mount -o ro -t tmpfs none /tmp; cd /mnt; exec \"$@\"";
    let container = format!(
        "unshare --mount --pid --fork --kill-child sh -c 'mount -t tmpfs none /mnt; {script}' sh"
    );
    let process = start(
        &sandbox,
        &format!("{container} {AS_USER} {java} -XX:+DisableAttachMechanism Rounds"),
    );
    assert_rounds(&sandbox, process.pid(), SOURCE, "container");
}

#[test]
fn flamegraph_and_serve_read_it_unasked_and_sym_names_a_method() {
    let sandbox = sandbox!();
    let Some(java) = javas(&sandbox).into_iter().next() else { return };
    let process = start(&sandbox, &format!("{java} -XX:-Inline Rounds"));
    let target = format!("-F 999 -p {}", process.pid());
    sandbox.run(&format!("recorder flamegraph {target} --filter 'sym == Rounds.serve || sym == Rounds.ten' --duration 200ms -o none.svg"));
    assert!(sandbox.stats().only_event().filtered > 100);
    let line = format!(
        "recorder flamegraph {target} --filter 'sym ~ *Rounds.burn* || sym ~ *invoke*' --wall --duration 500ms"
    );
    sandbox.run(&line).succeeds();
    assert!(Stacks::of(&sandbox, "").under(&["Rounds.thirty", "Rounds.burn"]) > 0.0);
    let agent = Agent::start(&sandbox, &target);
    let profile = agent.client.get("/debug/pprof/profile?seconds=1").profile();
    assert!(
        profile.under(&["void Rounds.serve()", "void Rounds.burn(long)"]) * 10
            > profile.total() * 9
    );
    agent.stop();
}

#[test]
fn views_of_the_sampled_instruction_name_its_method() {
    let sandbox = sandbox!(Paired);
    let Some(java) = javas(&sandbox).into_iter().next() else { return };
    let process = start(&sandbox, &format!("{java} Rounds"));
    let target = format!("--runtimes -F 200 -p {}", process.pid());
    sandbox.record(&format!("{target} --duration 300ms"));
    let top = format!("timeout --preserve-status 2.5 recorder top --stdio {target}");
    for view in ["recorder script -G", "recorder script -G --json", &top] {
        let shown = sandbox.run(view).succeeds();
        assert!(shown.stdout.contains("Rounds.burn"), "{shown:?}");
        assert!(!format!("{shown:?}").contains("did not describe"), "{shown:?}");
    }
    sandbox.run("recorder annotate").exits_with(1).says(&["--sort sym,srcline"]);
}

#[test]
fn a_command_gets_no_options() {
    let sandbox = sandbox!(Paired);
    let Some(java) = javas(&sandbox).into_iter().next() else { return };
    let output = sandbox
        .run(&format!("recorder record --runtimes -- sh -c '{java} -version 2>&1'"))
        .succeeds()
        .stdout;
    assert!(output.starts_with("openjdk version"), "{output}");
}

/// The share of the stacks that each method is in. `stacks` gives the methods of each, and its weight.
fn totals<'a>(stacks: impl Iterator<Item = (Vec<&'a str>, f64)>) -> BTreeMap<&'a str, f64> {
    let (mut totals, mut all) = (BTreeMap::<_, f64>::new(), 0.0);
    for (mut methods, weight) in
        stacks.filter(|it| it.0.contains(&"com.sun.tools.javac.main.Main.compile"))
    {
        methods.sort_unstable();
        methods.dedup();
        methods.into_iter().for_each(|method| *totals.entry(method).or_default() += weight);
        all += weight;
    }
    totals.into_iter().map(|(method, weight)| (method, weight / all)).collect()
}

#[test]
fn javac_is_whole_and_its_hottest_methods_are_flight_recorders() {
    const DRIVER: &str = r#"class Driver { public static void main(String[] arguments) {
        for (long round = 0; ; round++) {
            com.sun.tools.javac.Main.compile(new String[] {"-proc:none", "-d", "out", "Large.java"});
            if (round == 20) System.out.println();
        } } }"#;
    let sandbox = sandbox!(Alone);
    let method = |it| {
        format!(
            "List<String> m{it}(Map<String, Integer> all) {{ return all.entrySet().stream().filter(e -> e.getValue() > {it}).map(e -> e.getKey() + {it}).toList(); }}"
        )
    };
    write(
        &sandbox,
        "Large.java",
        &format!(
            "import java.util.*; class Large {{ {} }}",
            String::from_iter((0..40).map(method))
        ),
    );
    write(&sandbox, "Driver.java", DRIVER);
    for java in javas(&sandbox) {
        sandbox.run("javac --release 17 Driver.java").succeeds();
        let flight = "-XX:FlightRecorderOptions=stackdepth=1024 -Xlog:jfr+startup=off -XX:StartFlightRecording=filename=own.jfr,settings=none,+jdk.ExecutionSample#enabled=true,+jdk.ExecutionSample#period=2ms";
        let process = start(&sandbox, &format!("{java} {flight} Driver"));
        sandbox.record(&format!("--runtimes -F 499 -p {} --duration 6", process.pid()));
        process.signal(recorder_tests::process::Signal::TERM);
        process.wait();
        let (event, ours) = (sandbox.stats().only_event(), Stacks::of(&sandbox, ""));
        let in_java = ours.under(&["com.sun.tools.javac"]);
        assert!(
            ours.under(&["JavaMain", "Driver.main", "com.sun.tools.javac"]) > 0.98 * in_java,
            "{java}: {event:?}"
        );
        assert!(
            event.cut_stacks.iter().map(|it| it.1).sum::<u64>() * 50 < event.kept,
            "{java}: {event:?}"
        );
        let jfr = java.split(' ').next().unwrap().strip_suffix("java").unwrap().to_owned() + "jfr";
        let printed =
            sandbox.run(&format!("{jfr} print --stack-depth 1024 own.jfr")).succeeds().stdout;
        let plain = |frame: &'_ str| -> Option<String> {
            Some(frame.split_once('(')?.0.rsplit(' ').next()?.into())
        };
        // Flight Recorder has the warm-up too, so only its last seconds are compared.
        let samples = Vec::from_iter(printed.split("startTime = ").skip(1));
        let second =
            |it: &str| it[3..5].parse::<i32>().unwrap() * 60 + it[6..8].parse::<i32>().unwrap();
        let end = second(samples.last().unwrap());
        let late = samples.iter().filter(|it| (end + 1 - second(it)).rem_euclid(3600) <= 7);
        let theirs =
            Vec::from_iter(late.map(|it| (Vec::from_iter(it.lines().filter_map(plain)), 1.0)));
        let ours = Vec::from_iter(ours.0.iter().map(|(frames, weight)| {
            (Vec::from_iter(frames.iter().filter_map(|it| plain(it))), *weight)
        }));
        let [theirs, ours] = [&theirs, &ours].map(|stacks| {
            totals(stacks.iter().map(|it| (it.0.iter().map(String::as_str).collect(), it.1)))
        });
        let hottest =
            Vec::from_iter(theirs.iter().filter(|it| {
                *it.1 > 0.2 && it.0.starts_with("com.sun") && !it.0.contains("Lambda")
            }));
        assert!(hottest.len() > 10, "{java}: {theirs:?}");
        for (method, share) in hottest {
            let own = ours.get(method).copied().unwrap_or(0.0);
            assert!((own - share).abs() < 0.17, "{java}: {method} has {own}, not {share}");
        }
    }
}
