//! A terminal in tmux, to which a test sends keys and whose screen it reads.

use std::cell::RefCell;
use std::{fs, thread};

use recorder_tests::process::{Running, wait_until};
use recorder_tests::sandbox::Sandbox;

use super::read;

/// A tmux server of the test's own, with one command in it.
pub struct Terminal<'a> {
    sandbox: &'a Sandbox,
    last_screen: RefCell<String>,
    _server: Running,
}

impl<'a> Terminal<'a> {
    pub fn run(sandbox: &'a Sandbox, command: &str) -> Self {
        let script = "stty -g > modes-before; sh command; status=$?; stty -g > modes-after
            echo; echo \"ended with $status\"; read line";
        fs::write(sandbox.path("session"), script).unwrap();
        fs::write(sandbox.path("command"), format!("echo $$ > pid; exec {command}")).unwrap();
        let _ = fs::remove_file(sandbox.path("tmux"));
        let server = sandbox.spawn("tmux -D -S tmux -f /dev/null");
        wait_until("tmux listens", || {
            sandbox.run("tmux -N -S tmux list-sessions").status.success()
        });
        let terminal = Self { sandbox, last_screen: RefCell::default(), _server: server };
        terminal.tmux("new-session -d -x 140 -y 40 sh session");
        terminal
    }

    #[track_caller]
    fn tmux(&self, arguments: &str) -> String {
        self.sandbox.run(&format!("tmux -N -S tmux {arguments}")).succeeds().stdout
    }

    /// Sends keys, given as tmux's key names or as quoted text.
    pub fn press(&self, keys: &str) -> &Self {
        self.tmux(&format!("send-keys {keys}"));
        self
    }

    /// Waits until the screen has every phrase in `present` and none in `absent`. A run of spaces
    /// counts as one space.
    #[track_caller]
    pub fn shows(&self, present: &[&str], absent: &[&str]) -> &Self {
        wait_until(&format!("the screen has {present:?} and not {absent:?}"), || {
            self.last_screen.replace(self.tmux("capture-pane -p"));
            let screen = self.last_screen.borrow().split_whitespace().collect::<Vec<_>>().join(" ");
            let has = |phrase: &&str| screen.contains(phrase);
            present.iter().all(has) && !absent.iter().any(has)
        });
        self
    }

    /// The screen with the escape codes of its colours.
    pub fn styled_screen(&self) -> String {
        self.tmux("capture-pane -p -e")
    }

    pub fn signal(&self, name: &str) -> &Self {
        self.sandbox.run(&format!("sh -c 'kill -{name} $(cat pid)'")).succeeds();
        self
    }

    /// Closes the command's terminal, and waits for the command to exit.
    #[track_caller]
    pub fn hang_up(self) {
        let status = format!("/proc/{}/status", read(self.sandbox, "pid").trim());
        self.tmux("kill-session");
        wait_until("the command ends", || {
            fs::read_to_string(&status).map_or(true, |status| status.contains("State:\tZ"))
        });
    }

    /// Waits for the command to succeed, and checks that it left the terminal as it found it.
    #[track_caller]
    pub fn ends_restored(&self) {
        self.shows(&["ended with"], &[]);
        assert!(self.last_screen.borrow().contains("ended with 0"));
        assert_eq!(read(self.sandbox, "modes-after"), read(self.sandbox, "modes-before"));
        assert_eq!(self.tmux("display -p '#{alternate_on} #{cursor_flag}'"), "0 1\n");
    }
}

impl Drop for Terminal<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("the last screen:\n{}", self.last_screen.borrow());
        }
    }
}
