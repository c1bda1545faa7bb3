//! Chromium or Firefox, driven over WebDriver. Keys and clicks go through the browser's real input path, so a
//! test fails if the page cancels or misses them. Events dispatched by a script would hide that.

use serde_json::{Value, json};

use crate::process::Running;
use crate::sandbox::Sandbox;

/// WebDriver's codes for keys that type nothing.
pub mod key {
    pub const BACKSPACE: char = '\u{e003}';
    pub const TAB: char = '\u{e004}';
    pub const ENTER: char = '\u{e007}';
    pub const SHIFT: char = '\u{e008}';
    pub const CONTROL: char = '\u{e009}';
    pub const ESCAPE: char = '\u{e00c}';
    pub const HOME: char = '\u{e011}';
    pub const RIGHT: char = '\u{e014}';
    pub const DOWN: char = '\u{e015}';
}

/// Chromium has a wide window and a light theme, and Firefox a narrow window and a dark theme.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    Chromium,
    Firefox,
}

const FLAGS: [&str; 11] = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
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
    /// The `file:` URL of the sandbox.
    folder: String,
}

/// A position in the window, in pixels.
pub type Point = [f64; 2];

impl Browser {
    /// Opens a file from the sandbox in Chromium.
    pub fn open(sandbox: &Sandbox, file: &str) -> Option<Self> {
        Self::start(sandbox, Engine::Chromium).inspect(|browser| browser.load(file))
    }

    /// Reports a skip and returns `None` if the browser or its driver is missing.
    pub fn start(sandbox: &Sandbox, engine: Engine) -> Option<Self> {
        let (browser, driver, announcement) = match engine {
            Engine::Chromium => ("chromium", "chromedriver", "successfully on port "),
            Engine::Firefox => ("firefox-esr", "geckodriver", "Listening on 127.0.0.1:"),
        };
        (sandbox.has_program(browser) && sandbox.has_program(driver)).then_some(())?;
        // Firefox's profile goes into the sandbox, which is removed.
        let in_sandbox = if engine == Engine::Firefox { "--profile-root=. --log=info" } else { "" };
        // It takes a turn: a browser maps memory at random addresses, so a test that counts the whole host's
        // faults in some range would count its faults too.
        let mut driver = sandbox.spawn(&format!("{driver} --port=0 {in_sandbox}"));
        let port = loop {
            if let Some((_, port)) = driver.read_line().split_once(announcement) {
                break port.trim_end_matches('.').to_owned();
            }
        };
        let options = match engine {
            Engine::Chromium => json!({ "goog:chromeOptions": { "args": FLAGS } }),
            Engine::Firefox => json!({ "moz:firefoxOptions": {
                "binary": "/usr/lib/firefox-esr/firefox-esr",
                "args": ["-headless", "-width=500", "-height=900"],
                "prefs": { "network.dns.disabled": true, "ui.systemUsesDarkTheme": 1, "layout.css.prefers-color-scheme.content-override": 0 },
            } }),
        };
        let agent = ureq::Agent::config_builder().proxy(None).http_status_as_error(false);
        let mut browser = Self {
            _driver: driver,
            agent: agent.build().into(),
            session: format!("http://127.0.0.1:{port}/session"),
            folder: format!("file://{}", sandbox.path("").display()),
        };
        let made = browser.post("", json!({ "capabilities": { "alwaysMatch": options } }));
        browser.session += &format!("/{}", made["sessionId"].as_str().unwrap());
        Some(browser)
    }

    /// Opens a file from the sandbox.
    #[track_caller]
    pub fn load(&self, file: &str) {
        self.visit(&format!("{}{file}", self.folder));
    }

    #[track_caller]
    pub fn visit(&self, url: &str) {
        self.post("/url", json!({ "url": url }));
    }

    #[track_caller]
    pub fn reload(&self) {
        self.post("/refresh", json!({}));
    }

    #[track_caller]
    pub fn back(&self) {
        self.post("/back", json!({}));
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
        // In Firefox, only a script of the page itself sees the page's constants.
        let script = "const script = document.createElementNS('http://www.w3.org/1999/xhtml', 'script');
            script.textContent = `document.currentScript.remove();
                try { window.seen = [(${arguments[0]})] } catch (error) { window.seen = String(error) }`;
            window.seen = 'a syntax error';
            document.documentElement.append(script);
            return window.seen";
        let mut seen =
            self.post("/execute/sync", json!({ "script": script, "args": [expression] }));
        assert!(seen.is_array(), "{expression}: {seen}");
        seen[0].take()
    }

    #[track_caller]
    pub fn text(&self, expression: &str) -> String {
        self.read(expression).as_str().unwrap().into()
    }

    /// Scrolls to the element that a JavaScript expression evaluates to, and returns its centre.
    #[track_caller]
    pub fn middle_of(&self, element: &str) -> Point {
        self.point_in(element, "area.width / 2", "area.height / 2")
    }

    /// Scrolls to a point of an element, and returns it. `x` and `y` are expressions, which can use the
    /// element's `area`.
    #[track_caller]
    pub fn point_in(&self, element: &str, x: &str, y: &str) -> Point {
        let point =
            format!("(area => [area.x + {x}, area.y + {y}])({element}.getBoundingClientRect())");
        let scroll =
            "([x, y]) => (y < 130 || y > innerHeight - 20 || x < 0 || x > innerWidth - 20) &&
 scrollBy(x - innerWidth / 2, y - innerHeight / 2)";
        serde_json::from_value(self.read(&format!("({scroll})({point}), {point}"))).unwrap()
    }

    #[track_caller]
    pub fn click_on(&self, id: &str) {
        self.click(self.middle_of(&format!("byId('{id}')")));
    }

    #[track_caller]
    pub fn text_of(&self, id: &str) -> String {
        self.text(&format!("byId('{id}').textContent"))
    }

    /// Presses Tab, or Shift and Tab, until an element has the focus.
    #[track_caller]
    pub fn tab_to(&self, id: &str) {
        for _ in 0..40 {
            let position = format!("document.activeElement.compareDocumentPosition(byId('{id}'))");
            match self.read(&position).as_u64().unwrap() {
                0 => return,
                2 => self.press_with(key::SHIFT, key::TAB),
                _ => self.press(key::TAB),
            }
        }
        panic!(
            "Tab does not reach `{id}` from {}",
            self.text("document.activeElement.cloneNode().outerHTML")
        );
    }

    /// Presses and releases each key in turn. The focused element receives them.
    #[track_caller]
    pub fn press(&self, keys: impl ToString) {
        self.act("key", strokes(&keys.to_string()).collect());
    }

    #[track_caller]
    pub fn press_with(&self, modifier: char, keys: impl ToString) {
        let mut all = Vec::from_iter(strokes(&modifier.to_string()));
        all.splice(1..1, strokes(&keys.to_string()));
        self.act("key", all);
    }

    #[track_caller]
    pub fn hover(&self, point: Point) {
        self.act("mouse", vec![move_to(point)]);
    }

    #[track_caller]
    pub fn click(&self, point: Point) {
        self.drag(point, point);
    }

    #[track_caller]
    pub fn drag(&self, from: Point, to: Point) {
        self.act("mouse", stroke_between(from, to));
    }

    /// Drags a finger, or taps if the points are the same.
    #[track_caller]
    pub fn touch(&self, from: Point, to: Point) {
        self.act("touch", stroke_between(from, to));
    }

    #[track_caller]
    fn act(&self, device: &str, actions: Vec<Value>) {
        let mut source = json!({ "type": "key", "id": device, "actions": actions });
        if device != "key" {
            source["type"] = "pointer".into();
            source["parameters"] = json!({ "pointerType": device });
        }
        self.post("/actions", json!({ "actions": [source] }));
    }
}

fn move_to([x, y]: Point) -> Value {
    json!({ "type": "pointerMove", "x": x as i64, "y": y as i64, "duration": 0 })
}

fn stroke_between(from: Point, to: Point) -> Vec<Value> {
    let button = |stroke| json!({ "type": stroke, "button": 0 });
    let moves = (from != to).then(|| move_to(to));
    [move_to(from), button("pointerDown")]
        .into_iter()
        .chain(moves)
        .chain([button("pointerUp")])
        .collect()
}

fn strokes(keys: &str) -> impl Iterator<Item = Value> {
    keys.chars()
        .flat_map(|key| ["keyDown", "keyUp"].map(|stroke| json!({ "type": stroke, "value": key })))
}
