//! The page with the heat map, as a browser shows it.

use recorder_tests::sandbox;
use recorder_tests::sandbox::Sandbox;
use serde_json::{Value, json};

use super::super::builder::{LEAF, MAIN, NAMES, PID, Recording, SECOND, Sample, WORK};
use super::super::has_tools;
use super::{chromium, hostile, read};

/// `shares()` gives each box that is drawn, with its percentage of the width.
const HELPERS: &str = "
    const send = (type, id, x, y) => {
        const area = byId(id).getBoundingClientRect();
        byId(id).dispatchEvent(new PointerEvent(type, { bubbles: true, clientX: area.left + x, clientY: area.top + y }));
    };
    const atTime = (type, seconds) => {
        const cell = Math.floor(seconds * 1e9 / cellNs);
        send(type, 'heat', HEAT.left + (Math.floor(cell / rows) + 0.5) * cellWidth(), HEAT.top + (cell % rows + 0.5) * HEAT.cellHeight);
    };
    const atBox = (type, placed) => send(type, 'flame', placed.x + placed.width / 2, (placed.depth + 0.5) * BOX_HEIGHT);
    const set = (id, value) => {
        byId(id)[id == 'invert' ? 'checked' : 'value'] = value;
        byId(id).dispatchEvent(new Event(id == 'search' ? 'input' : 'change'));
    };
    const shares = () => view.boxes.map(it => `${labelOf(it.box)} ${Math.round(100 * it.width / view.boxes[0].width)}`).join(', ');";

fn in_page(sandbox: &Sandbox, flags: &str, body: &str) -> Value {
    sandbox.run(&format!("recorder export {flags} -o profile.html")).succeeds();
    chromium::evaluate(sandbox, &read(sandbox, "profile.html"), &format!("{HELPERS}{body}"))
}

#[test]
fn dragging_over_a_spike_in_a_minute_fills_the_graph_with_its_function() {
    let sandbox = sandbox!();
    if !has_tools(&sandbox, &["chromium"]) {
        return;
    }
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
    let body = "const seen = [shares()], hottest = heat.indexOf(Math.max(...heat)) * cellNs / 1e9;
        atTime('pointerdown', 37.401), atTime('pointermove', 37.5), atTime('pointerup', 37.599);
        seen.push(shares(), hottest, byId('flag').textContent);
        byId('reset').click();
        set('search', '^le'), seen.push(byId('status').textContent);
        atBox('click', view.boxes.find(it => labelOf(it.box) == 'work')), seen.push(shares());
        set('invert', true), seen.push(shares());
        set('thread', 0), seen.push(shares());
        return seen;";
    let expected = json!([
        "all 100, app 100, main 100, leaf 25, work 75",
        "all 100, app 100, main 100, leaf 100",
        37.4,
        "--time 38.400000,38.600000",
        "The whole recording: 3,192 samples, 3.19 us; 25.1% match the search",
        "all 100, app 100, main 100, work 100",
        "all 100, leaf 25, work 75, main 25, main 75, app 25, app 75",
        "all 100, work 100, main 100, app 100",
    ]);
    assert_eq!(in_page(&sandbox, NAMES, body), expected);
}

#[test]
fn hostile_names_run_no_script_and_nothing_is_fetched() {
    let sandbox = sandbox!();
    if !has_tools(&sandbox, &["chromium"]) {
        return;
    }
    hostile::save_recording(&sandbox);
    let body = "view.boxes.forEach(placed => atBox('pointermove', placed));
        set('search', '(<');
        return [window.ran ?? null, document.scripts.length, performance.getEntriesByType('resource').length,
            document.title, view.boxes.map(it => labelOf(it.box))];";
    let title = "</title></script><script>ran=3</script>";
    let seen = in_page(&sandbox, &format!("--title '{title}'"), body);
    assert_eq!(seen.as_array().unwrap()[..4], [Value::Null, 4.into(), 0.into(), title.into()]);
    for (_, shown) in hostile::NAMES {
        assert!(
            seen[4].as_array().unwrap().contains(&shown.replace(';', ":").into()),
            "no {shown} in {seen}"
        );
    }
}

#[test]
fn a_slow_call_can_be_chosen_and_losses_are_marked() {
    let sandbox = sandbox!();
    if !has_tools(&sandbox, &["chromium"]) {
        return;
    }
    let line = "recorder flamegraph --wall --calls handle --slower-than 250ms -o slow.html -- requests handle";
    sandbox.run(line).succeeds();
    let body = "const whole = view.boxes[0].box.period; set('call', 2);
        return [facts.calls.length, Math.round(whole / view.boxes[0].box.period), shares().includes('slow_path 100')];";
    assert_eq!(
        chromium::evaluate(&sandbox, &read(&sandbox, "slow.html"), &format!("{HELPERS}{body}")),
        json!([16, 16, true])
    );

    sandbox.run("recorder record -e page-faults -c 1 -g -m 2 -- stacks 300000").succeeds();
    let body = "return facts.losses.reduce((sum, [, text]) => sum + +text.split(' ').pop(), 0);";
    let lost = sandbox.stats().only_event().lost;
    assert!(lost > 0);
    assert_eq!(in_page(&sandbox, "", body), lost);
}
