//! Fetches profiles as Parca and Alloy do, with the configurations in the docs. Neither can be
//! installed from Debian or conda-forge, so their behaviour is modelled on their sources:
//!
//! - Parca: `pkg/config/config.go`, and `target.go` and `scrape.go` in `pkg/scrape`.
//! - Alloy: `scrape.go`, `target.go` and `scrape_loop.go` in `internal/component/pyroscope/scrape`.
//! - Pyroscope: `validate.go` and `limits.go` in `pkg/validation`.

use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

use recorder_tests::agent::{Agent, Client};
use recorder_tests::browser::Browser;
use recorder_tests::cgroup::Cgroup;
use recorder_tests::pprof::{Profile, Stack};
use recorder_tests::process::wait_until;
use recorder_tests::sandbox::Sandbox;
use recorder_tests::{docs, sandbox};
use serde_json::Value;
use yaml_rust2::YamlLoader;

use super::*;

const TOKEN: &str = "0123456789abcdef0123";
/// The profiles that Parca and Alloy request by default. Only the last is a delta profile.
const DEFAULT_PROFILES: [(&str, &str); 5] = [
    ("memory", "/debug/pprof/allocs"),
    ("block", "/debug/pprof/block"),
    ("goroutine", "/debug/pprof/goroutine"),
    ("mutex", "/debug/pprof/mutex"),
    ("process_cpu", PROFILE),
];

type Labels = BTreeMap<String, String>;

struct Collector {
    /// The path of the service discovery URL, without its host.
    discovery_path: String,
    /// The path of each enabled profile, and whether it is a delta.
    profiles: Vec<(String, bool)>,
    seconds: u64,
    timeout: Duration,
    /// Extra query parameters. If there are any, the collector appends each target's `seconds` to
    /// one list that all targets share.
    params: Vec<(&'static str, &'static str)>,
}

fn path_of(url: &str) -> String {
    url.strip_prefix("http://db-1:6464").unwrap().into()
}

impl Collector {
    /// Models Parca. An entry of `pprof_config` replaces the default entry, and inherits only its
    /// path.
    fn parca(more_profiles: &str) -> Self {
        let text = format!("{}        {more_profiles}", config("yaml"));
        let job = &YamlLoader::load_from_str(&text).unwrap()[0]["scrape_configs"][0];
        let (discovery, entries) =
            (&job["http_sd_configs"][0], &job["profiling_config"]["pprof_config"]);
        for client in [job, discovery] {
            assert!(client["authorization"]["credentials_file"].as_str().is_some());
            assert_eq!(client["authorization"]["type"].as_str(), Some("Bearer"));
        }
        let unlisted = DEFAULT_PROFILES.iter().filter(|(name, _)| entries[*name].is_badvalue());
        let mut profiles = Vec::from_iter(unlisted.map(|it| (it.1.to_owned(), it.1 == PROFILE)));
        for (name, entry) in entries.as_hash().unwrap() {
            let default = DEFAULT_PROFILES.iter().find(|it| name.as_str() == Some(it.0));
            if entry["enabled"].as_bool().unwrap_or(default.is_some()) {
                let path = entry["path"].as_str().or(default.map(|it| it.1)).unwrap();
                profiles.push((path.into(), entry["delta"].as_bool().unwrap_or(false)));
            }
        }
        let seconds = job["scrape_interval"].as_str().unwrap().trim_end_matches('s');
        let seconds = seconds.parse().unwrap();
        assert!(job["scrape_timeout"].is_badvalue());
        Self {
            discovery_path: path_of(discovery["url"].as_str().unwrap()),
            profiles,
            seconds,
            timeout: Duration::from_secs(seconds + 3),
            params: Vec::new(),
        }
    }

    /// Models Alloy. It requests one second less than its interval of 15 s, and adds those 14 s to
    /// its timeout of 10 s.
    fn alloy() -> Self {
        let text = config("alloy");
        assert_eq!(text.matches("bearer_token_file").count(), 2);
        assert!(!text.contains("scrape_interval") && !text.contains("scrape_timeout"));
        let is_enabled = |name| !text.contains(&format!("profile.{name} {{ enabled = false }}"));
        let enabled = DEFAULT_PROFILES.into_iter().filter(|it| is_enabled(it.0));
        Self {
            discovery_path: path_of(text.split_once("url ").unwrap().1.split('"').nth(1).unwrap()),
            profiles: enabled.map(|(_, path)| (path.into(), path == PROFILE)).collect(),
            seconds: 14,
            timeout: Duration::from_secs(10 + 14),
            params: Vec::new(),
        }
    }

    fn get(&self, url: &str) -> (String, Vec<u8>) {
        let request = ureq::get(url).header("Authorization", format!("Bearer {TOKEN}"));
        let request = request.config().proxy(None).timeout_global(Some(self.timeout)).build();
        let mut body = request.call().unwrap_or_else(|error| panic!("{url}: {error}")).into_body();
        (body.mime_type().unwrap().into(), body.read_to_vec().unwrap())
    }

    /// Each target's address and labels.
    fn discover(&self, client: &Client) -> Vec<(String, Labels)> {
        let (kind, body) = self.get(&client.url(&self.discovery_path));
        assert_eq!(kind, "application/json");
        let groups: Vec<Value> = serde_json::from_slice(&body).unwrap();
        let target = |mut group: Value| {
            let [address]: [String; 1] = serde_json::from_value(group["targets"].take()).unwrap();
            (address, serde_json::from_value(group["labels"].take()).unwrap())
        };
        groups.into_iter().map(target).collect()
    }

    /// Builds a profile's URL. `repeats` is how often `seconds` has been added to the shared
    /// parameters.
    fn url(&self, (address, labels): &(String, Labels), profile: usize, repeats: usize) -> String {
        let (path, is_delta) = &self.profiles[profile];
        let seconds = self.seconds.to_string();
        let repeats = if self.params.is_empty() { 1 } else { repeats };
        let mut pairs = self.params.clone();
        pairs.extend(std::iter::repeat_n(("seconds", &*seconds), repeats).filter(|_| *is_delta));
        pairs
            .extend(labels.iter().filter_map(|it| Some((it.0.strip_prefix("__param_")?, &**it.1))));
        pairs.sort_by_key(|pair| pair.0);
        let encoded = |text: &str| {
            let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.~".contains(&byte);
            let one = |it| if is_plain(it) { char::from(it).into() } else { format!("%{it:02X}") };
            text.bytes().map(one).collect::<String>()
        };
        let query = Vec::from_iter(pairs.iter().map(|it| format!("{}={}", it.0, encoded(it.1))));
        format!("http://{address}{path}?{}", query.join("&"))
    }

    /// Fetches one profile of each kind from each target, all concurrently.
    fn scrape(&self, targets: &[(String, Labels)], repeats: usize) -> Vec<Profile> {
        let urls = targets.iter().flat_map(|target| {
            (0..self.profiles.len()).map(move |profile| self.url(target, profile, repeats))
        });
        std::thread::scope(|scope| {
            let scrapes = Vec::from_iter(urls.map(|url| scope.spawn(move || self.get(&url).1)));
            scrapes.into_iter().map(|it| accepted(&it.join().unwrap())).collect()
        })
    }
}

fn config(language: &str) -> &'static str {
    docs::block(docs::SERVE, "Pyroscope and Parca", language)
}

/// Parses a profile, and checks it against the default limits of Parca and Pyroscope.
#[track_caller]
fn accepted(body: &[u8]) -> Profile {
    let profile = Profile::parse(body);
    let is_name = |text: &String| {
        text.starts_with(|c: char| c.is_ascii_alphabetic())
            && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    assert!(profile.types().as_flattened().iter().all(is_name), "{:?}", profile.types());
    let stacks = profile.stacks();
    assert!(stacks.len() <= 16_000 && profile.bytes <= 2 << 20, "{} bytes", profile.bytes);
    assert!(stacks.iter().flat_map(|it| &it.labels).all(|it| is_name(it.0) && it.1.len() <= 2048));
    profile
}

fn start(sandbox: &Sandbox, flags: &str) -> Agent {
    fs::write(sandbox.path("token"), TOKEN).unwrap();
    let mut agent = Agent::start(sandbox, &format!("--token-file token {flags}"));
    agent.client.headers = format!("Authorization: Bearer {TOKEN}\r\n");
    agent
}

fn run_in(sandbox: &Sandbox, cgroup: &Cgroup, command: &str) {
    let procs = cgroup.dir.join("cgroup.procs");
    sandbox.run(&format!("sh -c 'echo $$ > \"{}\"; exec {command}'", procs.display())).succeeds();
}

#[test]
fn the_documented_configurations_get_each_services_profile_in_time() {
    let sandbox = sandbox!();
    let Some(cgroup) = Cgroup::create("shop@a\\x2db.service") else { return };
    let agent = start(&sandbox, "--off-cpu --filter 'wait >= 10ms || state == running'");
    let workload = sandbox.spawn("shares");
    cgroup.add(workload.pid().into());
    let waits = docs::SERVE.split('`').find(|code| code.starts_with("offcpu: {")).unwrap();
    let with_params = |collector| Collector { params: vec![("filter", "cpu < 9999")], ..collector };
    let collectors = [
        Collector::parca(waits),
        Collector::alloy(),
        with_params(Collector::parca("")),
        with_params(Collector::alloy()),
    ];
    assert_eq!(collectors.each_ref().map(|it| it.profiles.len()), [2, 1, 1, 1]);
    let is_shop = |target: &(String, Labels)| target.1.get("systemd_unit") == Some(&cgroup.name);
    wait_until("the service is listed", || {
        collectors[0].discover(&agent.client).iter().any(is_shop)
    });

    let scrape = |collector: &Collector| {
        let targets = collector.discover(&agent.client);
        assert!(targets.iter().all(|(_, labels)| !labels["service_name"].is_empty()));
        // Repeat `seconds` as often as a fleet of 3,000 targets would.
        let profiles = collector.scrape(&targets, 3000);
        for (target, profiles) in targets.iter().zip(profiles.chunks(collector.profiles.len())) {
            let seconds = profiles[0].duration_ns as f64 / 1e9;
            assert!((0.0..1.0).contains(&(seconds - collector.seconds as f64)), "{seconds}");
            let in_workload = profiles[0].under(&["main", "burn"]);
            assert!(
                if is_shop(target) { in_workload > 100 } else { in_workload == 0 },
                "{target:?}"
            );
        }
    };
    std::thread::scope(|scope| {
        collectors.iter().for_each(|collector| drop(scope.spawn(|| scrape(collector))));
    });
    drop(workload);
    wait_until("the cgroup is empty", || fs::remove_dir(&cgroup.dir).is_ok());
}

#[test]
fn the_profiles_of_all_targets_add_up_to_the_hosts() {
    let sandbox = sandbox!();
    let container = "5a".repeat(32);
    let names = ["a.service", &format!("docker-{container}.scope"), "login.scope", "late.service"];
    let Some(cgroups) = names.into_iter().map(Cgroup::create).collect::<Option<Vec<_>>>() else {
        return;
    };
    let agent = start(&sandbox, &format!("{WANTED_FAULTS} -a"));
    let get = |query: &str| agent.client.get(&format!("{PROFILE}?last=10m&{query}")).profile();
    for (cgroup, faults) in cgroups.iter().zip([1, 20, 300]) {
        run_in(&sandbox, cgroup, &format!("faults {faults} 5"));
    }
    assert_eq!(get("").total(), 321);
    let targets = Collector::alloy().discover(&agent.client);
    // This service starts after the discovery, so the collector does not know of it.
    run_in(&sandbox, &cgroups[3], "faults 4000 5");

    let services = Vec::from_iter(targets.iter().map(|(_, labels)| &*labels["__param_service"]));
    assert_eq!(services, [&container, &cgroups[0].name, "other"]);
    assert_eq!(targets[0].1["container_id"], container);
    let profiles = Vec::from_iter(services.iter().map(|name| get(&format!("service={name}"))));
    assert_eq!(Vec::from_iter(profiles.iter().map(Profile::total)), [20, 1, 4300]);
    assert!(profiles[0].comments()[0].contains(": 20 samples kept"));
    let sorted = |mut stacks: Vec<Stack>| {
        stacks.sort();
        stacks
    };
    let parts = profiles.iter().flat_map(Profile::stacks).collect();
    assert_eq!(sorted(parts), sorted(get("").stacks()));

    assert_eq!(Collector::alloy().discover(&agent.client).len(), 4);
    let late = format!("service={}", cgroups[3].name);
    assert_eq!([&late, "service=other"].map(|query| get(query).total()), [4000, 300]);

    assert!(get("service=typo.service").comments()[1].contains("/targets does not list"));
    let page = agent.client.get(&format!("/flamegraph?service={container}")).has_status(200);
    fs::write(sandbox.path("page.html"), page.body).unwrap();
    if let Some(page) = Browser::open(&sandbox, "page.html") {
        assert!(page.text("document.title").contains(&format!("service {container}: ")));
    }
}

#[test]
fn each_targets_profiles_join_up_while_others_are_taken() {
    let sandbox = sandbox!();
    let agent = start(&sandbox, "-- cat");
    let series = |name: &str, seconds: f64| {
        let path = format!("{PROFILE}?seconds={seconds}&service={name}");
        let profiles = [(); 6].map(|()| agent.client.get(&path).profile());
        for [earlier, later] in profiles.array_windows() {
            // Allow a small gap, since the wall clock is read anew for each profile.
            let gap = later.start_ns.abs_diff(earlier.start_ns + earlier.duration_ns);
            assert!(gap < 1_000_000, "{name}: {gap} ns");
        }
    };
    std::thread::scope(|scope| {
        for (name, seconds) in [("a.service", 0.11), ("b.service", 0.17), ("other", 0.23)] {
            scope.spawn(move || series(name, seconds));
        }
    });
}

#[test]
fn a_large_profile_is_merged_to_fit_and_keeps_its_total() {
    let sandbox = sandbox!();
    let flags = "-e page-faults:u -c 1 -m 64M --window-size 64M --filter 'comm == distinct_stacks'";
    let agent = start(&sandbox, &format!("{flags} -a"));
    for _ in 0..3 {
        sandbox.run("distinct_stacks 20000").succeeds();
    }
    let get = |query: &str| agent.client.get(&format!("{PROFILE}?last=10m{query}")).has_status(200);
    let (whole, body) = (get("&merge=no").profile(), get("").body);
    let merged = accepted(&body);
    assert!(whole.stacks().len() > 16_000, "{:?}", whole.comments());
    assert_eq!(merged.types()[1], ["page_faults_u", "count"]);
    assert_eq!(merged.total(), whole.total());
    let own_samples = |profile: &Profile, name: &str| -> u64 {
        let stacks = profile.stacks().into_iter();
        stacks.filter(|it| it.functions.last().unwrap() == name).map(|it| it.samples).sum()
    };
    assert_eq!(own_samples(&merged, "left"), own_samples(&whole, "left"));
    let said = format!("with {} samples, are merged", merged.under(&["[rare stacks]"]));
    assert!(merged.comments().last().unwrap().contains(&said), "{:?}", merged.comments());
    if sandbox.has_program("go") {
        fs::write(sandbox.path("merged"), body).unwrap();
        let top = sandbox.run("go tool pprof -top merged").succeeds().stdout;
        assert!(top.contains(&format!("of {} total", whole.total())), "{top}");
    }
}
