//! The page with the heat map, as a browser shows it.

use recorder_tests::browser::{Browser, Point, key};
use recorder_tests::sandbox;
use recorder_tests::sandbox::Sandbox;
use serde_json::json;

use super::super::builder::{LEAF, MAIN, NAMES, PID, Recording, SECOND, Sample, WORK};
use super::hostile;

fn export_and_open(sandbox: &Sandbox, flags: &str) -> Option<Browser> {
    sandbox.run(&format!("recorder export {flags} -o profile.html")).succeeds();
    Browser::open(sandbox, "profile.html")
}

/// Each box that is drawn, with its percentage of the width.
fn shares(page: &Browser) -> String {
    let share = "it => `${labelOf(it.box)} ${Math.round(100 * it.width / view.boxes[0].width)}`";
    page.text(&format!("view.boxes.map({share}).join(', ')"))
}

fn on_canvas(page: &Browser, id: &str, x: &str, y: &str) -> Point {
    let area = format!("byId('{id}').getBoundingClientRect()");
    page.point(&format!("[{area}.left + {x}, {area}.top + {y}]"))
}

fn at_time(page: &Browser, seconds: f64) -> Point {
    let cell = format!("Math.floor({seconds} * 1e9 / cellNs)");
    let x = format!("HEAT.left + (Math.floor({cell} / rows) + 0.5) * cellWidth()");
    on_canvas(page, "heat", &x, &format!("HEAT.top + ({cell} % rows + 0.5) * HEAT.cellHeight"))
}

/// Returns a point in the middle of a box. `placed` is a JavaScript expression for one of
/// `view.boxes`.
fn at_box(page: &Browser, placed: &str) -> Point {
    let x = format!("{placed}.x + {placed}.width / 2");
    on_canvas(page, "flame", &x, &format!("({placed}.depth + 0.5) * BOX_HEIGHT"))
}

fn click(page: &Browser, id: &str) {
    page.click(page.middle_of(&format!("byId('{id}')")));
}

#[test]
fn a_spike_in_a_minute_is_explored_with_mouse_and_keys() {
    let sandbox = sandbox!();
    let mut recording = Recording::default().with_names(&sandbox);
    recording.fork(1, PID, PID + 1);
    for tick in 0..240_000 {
        let (time, is_spike) = (SECOND + tick * SECOND / 4000, (149_600..150_400).contains(&tick));
        if is_spike {
            recording.sample(Sample { tid: PID + 1, ..Sample::at(time, &[LEAF, MAIN]) });
        } else if tick % 100 == 0 {
            recording.sample(Sample::at(time, &[WORK, MAIN]));
        }
    }
    recording.save(&sandbox);
    let Some(page) = export_and_open(&sandbox, NAMES) else { return };
    let whole = "all 100, app 100, main 100, leaf 25, work 75";
    assert_eq!(shares(&page), whole);
    assert_eq!(page.read("heat.indexOf(Math.max(...heat)) * cellNs / 1e9"), 37.4);

    page.drag(at_time(&page, 37.401), at_time(&page, 37.599));
    assert_eq!(shares(&page), "all 100, app 100, main 100, leaf 100");
    assert_eq!(page.text("byId('flag').textContent"), "--time 38.400000,38.600000");
    click(&page, "reset");

    click(&page, "search");
    page.press(format!("^lex{}", key::BACKSPACE));
    assert_eq!(page.text("byId('search').value"), "^le");
    assert_eq!(
        page.text("byId('status').textContent"),
        "The whole recording: 3,192 samples, 3.19 us; 25.1% match the search"
    );
    page.click(at_box(&page, "view.boxes.find(it => labelOf(it.box) == 'work')"));
    assert_eq!(shares(&page), "all 100, app 100, main 100, work 100");
    page.press(key::ESCAPE);
    assert_eq!([shares(&page), page.text("byId('search').value")], [whole, ""]);

    click(&page, "search");
    page.press(format!("{} ", key::TAB));
    assert_eq!(shares(&page), "all 100, leaf 25, work 75, main 25, main 75, app 25, app 75");
    click(&page, "title");
    page.press(format!("{}{}", key::TAB, key::DOWN));
    assert_eq!(shares(&page), "all 100, work 100, main 100, app 100");
}

#[test]
fn hostile_names_run_no_script_and_nothing_is_fetched() {
    let sandbox = sandbox!();
    hostile::save_recording(&sandbox);
    let title = "</title></script><script>ran=3</script>";
    let Some(page) = export_and_open(&sandbox, &format!("--title '{title}'")) else { return };
    let mut tips = Vec::new();
    for index in 0..page.read("view.boxes.length").as_u64().unwrap() {
        page.hover(at_box(&page, &format!("view.boxes[{index}]")));
        tips.push(page.text("byId('tip').textContent").lines().next().unwrap().to_owned());
    }
    for (_, shown) in hostile::NAMES {
        assert!(tips.contains(&shown.replace(';', ":")), "no {shown} in {tips:?}");
    }
    click(&page, "search");
    page.press("(<");
    let seen = page.read(
        "[window.ran ?? null, document.scripts.length, performance.getEntriesByType('resource').length,
          document.title]",
    );
    assert_eq!(seen, json!([null, 3, 0, title]));
}

#[test]
fn a_slow_call_can_be_chosen_and_losses_are_marked() {
    let sandbox = sandbox!();
    let line = "recorder flamegraph --wall --calls handle --slower-than 250ms -o slow.html -- requests handle";
    sandbox.run(line).succeeds();
    let Some(page) = Browser::open(&sandbox, "slow.html") else { return };
    let period = || page.read("view.boxes[0].box.period").as_f64().unwrap();
    let whole = period();
    page.press(String::from_iter([key::TAB, key::TAB, key::DOWN, key::DOWN, key::DOWN]));
    assert_eq!(page.read("[facts.calls.length, byId('call').value]"), json!([16, "2"]));
    assert_eq!((whole / period()).round(), 16.0);
    assert!(shares(&page).contains("slow_path 100"));
    drop(page);

    sandbox.run("recorder record -e page-faults -c 1 -g -m 2 -- stacks 300000").succeeds();
    let lost = sandbox.stats().only_event().lost;
    assert!(lost > 0);
    let page = export_and_open(&sandbox, "").unwrap();
    assert_eq!(
        page.read("facts.losses.reduce((sum, [, it]) => sum + +it.split(' ').pop(), 0)"),
        lost
    );
}
