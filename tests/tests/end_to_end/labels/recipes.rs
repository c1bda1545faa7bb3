//! The guide's recipes for labels, beyond those that its own test runs.

use recorder_tests::docs;
use recorder_tests::pprof::Profile;
use recorder_tests::servers::Postgres;

use super::*;

/// The commands under a heading of the guide, for the process `pid`.
fn recipe(heading: &str, pid: u32) -> Vec<String> {
    let lines = docs::block(docs::GUIDE, heading, "sh").lines();
    lines.map(|line| line.replace("$PID", &pid.to_string())).collect()
}

/// The shares that the `values` have of their sum.
fn shares(counts: &Counts, values: [&str; 3]) -> [f64; 3] {
    let counts = values.map(|value| counts.get(value).copied().unwrap_or(0) as f64);
    counts.map(|count| count / counts.iter().sum::<f64>())
}

#[track_caller]
fn assert_near(found: [f64; 3], expected: [f64; 3], case: &str) {
    println!("{case}: {found:.3?} against {expected:.3?}");
    assert!((0..3).all(|it| (found[it] - expected[it]).abs() < 0.06), "{case}");
}

#[test]
fn each_query_of_postgresql_gets_its_share_and_the_slowest_its_sql() {
    let sandbox = sandbox!(Alone);
    let Some(postgres) = Postgres::start(&sandbox) else { return };
    let commands = recipe("Each query of PostgreSQL", postgres.server.pid());
    // The three do the same work, and are run once, twice and three times.
    let query = |name, rows| {
        format!("SELECT count(*) AS {name} FROM generate_series({rows}, {rows} + 20000);")
    };
    let script = ["a", "b", "b", "c", "c", "c"].map(|name| query(name, ":first")).join("\n");
    let script = format!("\\set first random(1, 1000)\n{script}");
    for protocol in ["simple", "prepared"] {
        let script =
            if protocol == "simple" { script.clone() } else { script.replace(":first", "7") };
        let _load =
            sandbox.spawn(&format!("{} -M {protocol}", postgres.run_script(&script, 1, 60)));
        sandbox.run(&commands[0]).succeeds();
        let shapes = ["a", "b", "c"].map(|name| query(name, "?").replace("20000", "?"));
        let found = shares(&samples(&sandbox, "query"), shapes.each_ref().map(|it| &it[..]));
        assert_near(found, [1.0, 2.0, 3.0].map(|runs| runs / 6.0), protocol);
    }
    let _load = sandbox.spawn(&postgres.run_script("SELECT 1;\nSELECT pg_sleep(0.2);", 1, 60));
    sandbox.run(&commands[1]).succeeds();
    let report = sandbox.run("recorder report").succeeds().stdout;
    let slowest = report.lines().skip_while(|line| !line.contains("--call ")).nth(1);
    assert!(slowest.is_some_and(|it| it.ends_with("query=\"SELECT pg_sleep(?);\"")), "{report}");
    let stacks = sandbox.run("recorder export --format folded --call 1").succeeds().stdout;
    assert!(stacks.contains(";pg_sleep;"), "{stacks}");
}

#[test]
fn a_lock_comes_with_its_holder() {
    let sandbox = sandbox!(Paired);
    let command = recipe("A contended lock and its holder", 0).remove(0);
    sandbox.run(&format!("{} -- objects", command.replace("-p 0 --duration 3", ""))).succeeds();
    let stacks = sandbox.run("recorder export --format folded -e offcpu-time").succeeds().stdout;
    let mut of_lock = stacks.lines().filter(|it| it.starts_with("table_lock;waiter;"));
    assert!(of_lock.any(|it| it.contains("release_table")), "{stacks}");
}

#[test]
fn each_endpoint_of_a_go_service_gets_the_share_that_go_gives_it() {
    let sandbox = sandbox!(Alone);
    if !sandbox.has_program("go") {
        return;
    }
    fs::write(sandbox.path("main.go"), include_str!("../../../programs/endpoints.go")).unwrap();
    sandbox.run("go build -o built main.go").succeeds();
    let service = sandbox.spawn("./built own.pprof");
    sandbox.run(&recipe("Each endpoint of a Go service", service.pid())[0]).succeeds();
    service.wait().succeeds();
    let mut own = Counts::new();
    for stack in Profile::parse(&fs::read(sandbox.path("own.pprof")).unwrap()).stacks() {
        *own.entry(stack.labels.get("endpoint").cloned().unwrap_or_default()).or_default() +=
            stack.samples;
    }
    let endpoints = ["/cart", "/login", "/search"];
    assert_near(shares(&samples(&sandbox, "endpoint"), endpoints), shares(&own, endpoints), "Go");
}

#[test]
fn the_slowest_file_of_a_build_comes_first() {
    let sandbox = sandbox!(Paired);
    if !sandbox.has_program("make") {
        return;
    }
    let functions = |count| {
        String::from_iter(
            (0..count).map(|it| format!("int f{it}(int x) {{ return x / {it}1; }}\n")),
        )
    };
    for (name, count) in [("small.c", 1), ("large.c", 1000), ("middling.c", 100)] {
        fs::write(sandbox.path(name), functions(count).replace("/ 01", "/ 1")).unwrap();
    }
    fs::write(sandbox.path("Makefile"), "all: small.o large.o middling.o\n").unwrap();
    sandbox.run(&recipe("The slowest file of a build", 0)[0]).succeeds();
    let (slowest, _) = samples(&sandbox, "cmdline").into_iter().max_by_key(|it| it.1).unwrap();
    assert!(slowest.contains("cc1 ") && slowest.contains(" large.c "), "{slowest}");
}
