//! `top`: sessions, their counters and their hottest functions, as they change.

mod gauge;
mod panel;
mod screen;
mod worker;

use std::io::IsTerminal;
use std::mem::ManuallyDrop;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::Result;
use perftap_common::name::Segment;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyEventKind, KeyModifiers};

use super::arguments::Which;
use crate::session::find;
use crate::support::console;
use crate::support::failure::{Failure, Outcome};
use worker::{Command, Scene};

const TICK: Duration = Duration::from_millis(50);

#[derive(Default)]
struct State {
    scene: Scene,
    /// The label that is being typed.
    typing: Option<String>,
}

pub fn top(which: &Which) -> Outcome {
    if !std::io::stdout().is_terminal() || !std::io::stdin().is_terminal() {
        return Err(Failure::Usage(
            "top needs a terminal; in a script, use `perftap status` and `perftap record`".into(),
        )
        .into());
    }
    let first: Option<Segment> = find::named(which)?
        .map(|_| find::find(which, find::LAUNCH_GRACE))
        .transpose()?
        .map(|session| session.segment);
    console::hide_progress();
    perftap_agent::outside::raise_limits();
    // Being ended must still close our windows, and give the terminal back.
    let is_ended = console::watch_for(&[libc::SIGTERM, libc::SIGHUP, libc::SIGINT])?;
    let ((commands, inbox), (outbox, scenes)) = (mpsc::channel(), mpsc::channel());
    let worker = std::thread::spawn(move || worker::serve(first, &inbox, &outbox));
    // Dropping a terminal that has hung up would panic, and leave our windows open.
    let outcome = ratatui::try_init().map(ManuallyDrop::new).map_err(Into::into).and_then(|mut terminal| {
        let outcome = show(&mut terminal, &commands, &scenes, is_ended);
        let _ = terminal.show_cursor();
        outcome
    });
    let _ = ratatui::try_restore();
    drop(commands);
    worker.join().unwrap_or_default().iter().for_each(|farewell| console::tell(farewell));
    outcome.map(|()| 0)
}

fn show(
    terminal: &mut DefaultTerminal,
    commands: &mpsc::Sender<Command>,
    scenes: &mpsc::Receiver<Scene>,
    is_ended: impl Fn() -> bool,
) -> Result<()> {
    let (mut state, mut is_stale) = (State::default(), true);
    while !is_ended() {
        if let Some(scene) = scenes.try_iter().last() {
            (state.scene, is_stale) = (scene, true);
        }
        if std::mem::take(&mut is_stale) {
            terminal.draw(|frame| {
                screen::draw(frame, &state.scene, state.typing.as_deref(), console::style().colour)
            })?;
        }
        if event::poll(TICK)? {
            is_stale = true;
            let Event::Key(key) = event::read()? else { continue };
            match state.press(key) {
                Some(Command::Quit) => break,
                command => command.into_iter().try_for_each(|command| commands.send(command))?,
            }
        }
    }
    Ok(())
}

impl State {
    fn press(&mut self, key: KeyEvent) -> Option<Command> {
        (key.kind == KeyEventKind::Press).then_some(())?;
        if key.modifiers.contains(KeyModifiers::CONTROL) {
            return (key.code == KeyCode::Char('c')).then_some(Command::Quit);
        }
        match (&mut self.typing, key.code) {
            (Some(_), KeyCode::Enter) => return self.typing.take().map(Command::Label),
            (Some(_), KeyCode::Esc) => self.typing = None,
            (Some(label), KeyCode::Backspace) => _ = label.pop(),
            (Some(label), KeyCode::Char(c)) => label.push(c),
            (None, KeyCode::Char('l')) => self.typing = Some(String::new()),
            (None, KeyCode::Char(' ')) => return Some(Command::Toggle),
            (None, KeyCode::Char('d')) => return Some(Command::Diff),
            (None, KeyCode::Char('q')) => return Some(Command::Quit),
            (None, KeyCode::Up | KeyCode::Char('k')) => return Some(Command::Move(-1)),
            (None, KeyCode::Down | KeyCode::Char('j')) => return Some(Command::Move(1)),
            _ => {}
        }
        None
    }
}
