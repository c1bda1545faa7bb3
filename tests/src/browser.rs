//! Chromium, driven over WebDriver. Keys and clicks go through the browser's real input path, so a
//! test fails if the page cancels or misses them. Events dispatched by a script would hide that.

use serde_json::{Value, json};

use crate::process::Running;
use crate::sandbox::Sandbox;

/// WebDriver's codes for keys that type nothing.
pub mod key {
    pub const BACKSPACE: char = '\u{e003}';
    pub const TAB: char = '\u{e004}';
    pub const ESCAPE: char = '\u{e00c}';
    pub const DOWN: char = '\u{e015}';
}

const FLAGS: [&str; 11] = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--window-size=1200,1000",
    // The driver talks to the browser over a pipe, so no debugging port is opened.
    "--remote-debugging-pipe",
    // The tests run as root, and Chromium's sandbox does not support root.
    "--no-sandbox",
];

pub struct Browser {
    /// The browser is in the driver's process group, so dropping this kills both.
    _driver: Running,
    agent: ureq::Agent,
    session: String,
}

/// A position in the window, in pixels.
pub type Point = [f64; 2];

impl Browser {
    /// Opens a file from the sandbox. Reports a skip and returns `None` if Chromium or its driver
    /// is missing.
    pub fn open(sandbox: &Sandbox, file: &str) -> Option<Self> {
        (sandbox.has_program("chromium") && sandbox.has_program("chromedriver")).then_some(())?;
        let mut driver = sandbox.spawn_without_turn("chromedriver --port=0");
        let port = loop {
            if let Some((_, port)) = driver.read_line().split_once("successfully on port ") {
                break port.trim_end_matches('.').to_owned();
            }
        };
        let agent = ureq::Agent::config_builder().proxy(None).http_status_as_error(false);
        let session = format!("http://127.0.0.1:{port}/session");
        let mut browser = Self { _driver: driver, agent: agent.build().into(), session };
        let options = json!({ "goog:chromeOptions": { "args": FLAGS } });
        let made = browser.post("", json!({ "capabilities": { "alwaysMatch": options } }));
        browser.session += &format!("/{}", made["sessionId"].as_str().unwrap());
        browser.post("/url", json!({ "url": format!("file://{}", sandbox.path(file).display()) }));
        Some(browser)
    }

    #[track_caller]
    fn post(&self, command: &str, body: Value) -> Value {
        let answer = self.agent.post(format!("{}{command}", self.session)).send(body.to_string());
        let (head, text) = answer.unwrap().into_parts();
        let mut answer: Value = serde_json::from_reader(text.into_reader()).unwrap();
        assert!(head.status.is_success(), "{command} {body}: {answer}");
        answer["value"].take()
    }

    /// Evaluates a JavaScript expression. Use it only to inspect the page, not to change it.
    #[track_caller]
    pub fn read(&self, expression: &str) -> Value {
        self.post("/execute/sync", json!({ "script": format!("return {expression}"), "args": [] }))
    }

    #[track_caller]
    pub fn text(&self, expression: &str) -> String {
        self.read(expression).as_str().unwrap().into()
    }

    /// Returns the centre of the element that a JavaScript expression evaluates to.
    #[track_caller]
    pub fn middle_of(&self, element: &str) -> Point {
        let middle = "area => [area.x + area.width / 2, area.y + area.height / 2]";
        self.point(&format!("({middle})({element}.getBoundingClientRect())"))
    }

    #[track_caller]
    pub fn point(&self, expression: &str) -> Point {
        serde_json::from_value(self.read(expression)).unwrap()
    }

    /// Presses and releases each key in turn. The focused element receives them.
    #[track_caller]
    pub fn press(&self, keys: impl ToString) {
        let keys = keys.to_string();
        let strokes = keys.chars().flat_map(|key| {
            ["keyDown", "keyUp"].map(|stroke| json!({ "type": stroke, "value": key }))
        });
        self.act("key", strokes.collect());
    }

    /// Types into the dialog that the page has opened, and confirms it.
    #[track_caller]
    pub fn answer_prompt(&self, text: &str) {
        self.post("/alert/text", json!({ "text": text }));
        self.post("/alert/accept", json!({}));
    }

    #[track_caller]
    pub fn hover(&self, point: Point) {
        self.act("pointer", vec![move_to(point)]);
    }

    #[track_caller]
    pub fn click(&self, point: Point) {
        self.drag(point, point);
    }

    #[track_caller]
    pub fn drag(&self, from: Point, to: Point) {
        let button = |stroke| json!({ "type": stroke, "button": 0 });
        self.act(
            "pointer",
            vec![move_to(from), button("pointerDown"), move_to(to), button("pointerUp")],
        );
    }

    #[track_caller]
    fn act(&self, device: &str, actions: Vec<Value>) {
        let source = json!({ "type": device, "id": device, "actions": actions });
        self.post("/actions", json!({ "actions": [source] }));
    }
}

fn move_to([x, y]: Point) -> Value {
    json!({ "type": "pointerMove", "x": x as i64, "y": y as i64, "duration": 0 })
}
