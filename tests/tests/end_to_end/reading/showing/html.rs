//! The page, as a browser shows it.

use recorder_tests::browser::{Browser, Engine, Point, key};
use recorder_tests::process::wait_until;
use recorder_tests::sandbox;
use recorder_tests::sandbox::Sandbox;
use serde_json::json;

use super::super::builder::{LEAF, MAIN, NAMES, PID, Recording, SECOND, Sample, WORK};
use super::{hostile, save_awkward_names};

const WHOLE: &str = "all 100, app 100, main 100, leaf 25, work 75";

fn export_and_open(sandbox: &Sandbox, flags: &str) -> Option<Browser> {
    sandbox.run(&format!("recorder export {flags} -o profile.html")).succeeds();
    Browser::open(sandbox, "profile.html")
}

/// A minute in `work`, and a second thread that is busy in `leaf` from 37.4 to 37.6 s.
fn open_spike(sandbox: &Sandbox, engine: Engine) -> Option<Browser> {
    let mut recording = Recording::default().with_names(sandbox);
    recording.fork(1, PID, PID + 1);
    for tick in 0..240_000 {
        let (time, is_spike) = (SECOND + tick * SECOND / 4000, (149_600..150_400).contains(&tick));
        if is_spike {
            recording.sample(Sample { tid: PID + 1, ..Sample::at(time, &[LEAF, MAIN]) });
        } else if tick % 100 == 0 {
            recording.sample(Sample::at(time, &[WORK, MAIN]));
        }
    }
    recording.save(sandbox);
    sandbox.run(&format!("recorder export {NAMES} -o profile.html")).succeeds();
    Browser::start(sandbox, engine).inspect(|page| page.load("profile.html"))
}

fn at_time(page: &Browser, seconds: f64) -> Point {
    page.at_cell(&format!("Math.floor({seconds} * 1e9 / cellNs)"))
}

#[test]
fn a_spike_in_a_minute_is_explored_with_a_mouse_and_back_undoes_each_step() {
    let sandbox = sandbox!();
    let Some(page) = open_spike(&sandbox, Engine::Chromium) else { return };
    assert_eq!(page.shares(), WHOLE);
    assert_eq!(page.read("map.heat.indexOf(Math.max(...map.heat)) * cellNs / 1e9"), 37.4);

    page.drag(at_time(&page, 37.401), at_time(&page, 37.599));
    let spike = "all 100, app 100, main 100, leaf 100";
    assert_eq!(page.shares(), spike);
    assert_eq!(page.text_of("flag"), "recorder report --time 38.400000,38.599999999");
    page.click_on("reset");

    page.type_into("search", &format!("lex{}", key::BACKSPACE));
    assert_eq!(page.text_of("status"), "The whole recording — 3,192 samples, 3.19 us of CPU time");
    assert_eq!(page.text_of("matched"), "25.1% of the selection matches: leaf.");
    page.click(page.at_box_named("leaf"));
    assert_eq!(
        [page.shares(), page.text_of("matched")],
        [spike, "100.0% of the zoomed box matches: leaf."]
    );
    page.click_on("invert");
    page.click(page.at_box_named("work"));
    let inverted = "all 100, work 100, main 100, app 100";
    assert_eq!([page.shares(), page.text_of("matched")], [inverted, "No name matches."]);

    let link = page.text("location.href");
    page.visit("about:blank");
    page.visit(&link);
    assert_eq!([page.shares(), page.text("byId('search').value")], [inverted, "le"]);
    (0..4).for_each(|_| page.back());
    assert_eq!([page.shares(), page.text("byId('search').value")], [spike, "le"]);
    (0..2).for_each(|_| page.back());
    assert_eq!([page.shares(), page.text("byId('search').value")], [WHOLE, ""]);
    page.back();
    assert!(page.text_of("status").starts_with("+37.40 s to +37.60 s"));

    page.visit(&format!("{link}&time=9,x&tid=0&state=toString&sort=__proto__&call=-1&value=a"));
    assert_eq!(page.shares(), inverted);
}

fn use_keys_alone(engine: Engine) {
    let sandbox = sandbox!();
    let Some(page) = open_spike(&sandbox, engine) else { return };
    let looks = page.read("[getComputedStyle(document.body).backgroundColor, document.documentElement.scrollWidth <= innerWidth]");
    assert_eq!(
        looks,
        json!([
            if engine == Engine::Firefox { "rgb(28, 28, 31)" } else { "rgb(250, 250, 250)" },
            true
        ])
    );
    page.choose("tid", 1);
    assert_eq!(page.shares(), "all 100, app 100, main 100, work 100");
    assert_eq!(page.text_of("flag"), "recorder report --filter 'tid == 100'");
    page.press(key::ESCAPE);

    page.tab_to("heat");
    page.press(key::RIGHT.to_string().repeat(74));
    page.press_with(key::SHIFT, key::RIGHT.to_string().repeat(2));
    assert!(
        page.text_of("status").starts_with("+37.00 s to +38.01 s — 833 samples"),
        "{}",
        page.text_of("status")
    );
    page.press(key::ESCAPE);

    page.tab_to("flame");
    page.press(String::from_iter([key::DOWN; 3]));
    assert_eq!(page.text_of("figures"), "2.39 us, 2,392 samples, 74.9% of all");
    page.press(format!("{}c/", key::ENTER));
    assert_eq!(page.shares(), "all 100, app 100, main 100, work 100");
    page.press_with(key::CONTROL, 'v');
    assert_eq!(page.text("byId('search').value"), "work");
    page.press(key::BACKSPACE.to_string().repeat(4));

    page.tab_to("relate");
    page.press(key::ENTER);
    assert_eq!(
        [page.text_of("callers"), page.text_of("callees")],
        ["2.39 us\u{2002}100.0%main", ""]
    );
    page.tab_to("sort-name");
    page.press(String::from_iter([key::ENTER, key::TAB, key::DOWN, key::ENTER]));
    assert_eq!(page.text_of("callees"), "2.39 us\u{2002}74.9%work800 ns\u{2002}25.1%leaf");
}

#[test]
fn the_keyboard_is_enough_in_chromium() {
    use_keys_alone(Engine::Chromium);
}

#[test]
fn the_keyboard_is_enough_in_firefox() {
    use_keys_alone(Engine::Firefox);
}

#[test]
fn a_finger_chooses_a_range_and_a_box() {
    let sandbox = sandbox!();
    let Some(page) = open_spike(&sandbox, Engine::Chromium) else { return };
    let leaf = page.at_box_named("leaf");
    page.touch(leaf, leaf);
    // The browser takes a moment to tell a tap from other gestures.
    wait_until("the tap zooms", || page.text("byId('name').value") == "leaf");
    assert_eq!(page.read("byId('tip').hidden"), true);
    // The drag comes last, since a browser can take a tap after a fast one for stopping a fling.
    page.touch(at_time(&page, 30.201), at_time(&page, 45.201));
    assert!(
        page.text_of("status").starts_with("+30.20 s to +45.21 s"),
        "{}",
        page.text_of("status")
    );
}

#[test]
fn a_search_is_literal_unless_asked_and_a_long_name_is_shortened_in_its_tooltip() {
    let sandbox = sandbox!();
    let long = save_awkward_names(&sandbox);
    let Some(page) = export_and_open(&sandbox, "") else { return };
    let search = |text| {
        page.type_into("search", text);
        page.text_of("matched")
    };
    assert_eq!(search("Matrix::operator+"), "10.0% of the selection matches: Matrix::operator+.");
    assert_eq!(search("[io]"), "No name matches.");
    page.click_on("regex");
    assert_eq!(
        search("r[+*]$"),
        "70.0% of the selection matches: Matrix::operator* 60.0%, Matrix::operator+ 10.0%."
    );
    assert!(search("(").contains("Invalid regular expression"));
    page.press(key::ESCAPE);
    assert_eq!(page.read("[view.search, view.regex]"), json!(["", "1"]));
    assert!(search("push_back").ends_with("matches: std::vector<…>::push_back."));
    let java = "abbreviated('java.util.List com.shop.orders.Cart.items(com.shop.Filter, int)', 18)";
    assert_eq!(page.text(java), "…orders.Cart.items");
    let point = page.at_box("flame.placed.find(it => labelOf(it.box).length > 1000)");
    page.hover(point);
    assert!(
        page.read("byId('tip').offsetHeight")
            .as_u64()
            .is_some_and(|height| (20..150).contains(&height))
    );
    page.click(point);
    assert_eq!(page.text("byId('name').value"), long);
}

#[test]
fn hostile_names_run_no_script_and_nothing_is_fetched() {
    let sandbox = sandbox!();
    hostile::save_recording(&sandbox);
    let title = "</title></script><script>ran=3</script>";
    let Some(page) = export_and_open(&sandbox, &format!("--title '{title}'")) else { return };
    let mut tips = Vec::new();
    for index in 0..page.read("flame.placed.length").as_u64().unwrap() {
        page.hover(page.at_box(&format!("flame.placed[{index}]")));
        tips.push(page.text_of("tip").lines().next().unwrap().to_owned());
    }
    page.click_on("table-tab");
    page.type_into("search", "a");
    page.type_into("search", "");
    let rows = page.text_of("rows");
    for (_, shown) in hostile::NAMES {
        assert!(
            tips.iter().any(|tip| tip == shown) && rows.contains(shown),
            "no {shown} in {tips:?}"
        );
    }
    let seen = page.read(
        "[window.ran ?? null, document.scripts.length, performance.getEntriesByType('resource').length,
          document.title]",
    );
    assert_eq!(seen, json!([null, 3, 0, title]));
}

#[test]
fn one_call_says_so_and_losses_are_marked_and_merged_samples_have_no_map() {
    let sandbox = sandbox!();
    sandbox.record("--wall --calls handle --slower-than 250ms -- requests handle");
    let Some(page) = export_and_open(&sandbox, "--call 3") else { return };
    let (status, caption) = (page.text_of("status"), page.text_of("caption"));
    let samples = page.read("shown.figures.total.samples[0]");
    assert!(status.starts_with("In call 3 (") && status.contains("ms blocked, "), "{status}");
    assert!(
        caption.starts_with(&format!("wall-clock: {samples} sample"))
            && caption.contains(" in call 3 ("),
        "{caption}"
    );
    assert!(page.shares().contains("slow_path"));

    sandbox.run("recorder record -e page-faults -c 1 -g -m 2 -- stacks 300000").succeeds();
    let lost = sandbox.stats().only_event().lost;
    assert!(lost > 0);
    sandbox.run("recorder export -o lossy.html").succeeds();
    page.load("lossy.html");
    assert_eq!(
        page.read("facts.losses.reduce((sum, [, it]) => sum + +it.split(' ').pop(), 0)"),
        lost
    );

    sandbox.run("recorder flamegraph -g --aggregate -e page-faults -c 1 -o merged.html -- faults 100 300").succeeds();
    page.load("merged.html");
    assert!(
        page.read("byId('heat').checkVisibility()") == false
            && page.text_of("help").contains("no times")
    );
    assert!(page.shares().contains("touch_other"));
}
