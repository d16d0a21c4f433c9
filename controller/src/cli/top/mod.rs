//! The verb `top`: a live view of the sessions, their counters and their hottest functions.
//!
//! The main thread reads keys and draws. A worker thread does everything slow, and sends the main thread
//! a *scene*: the text of all that is on the screen.

mod keys;
mod panel;
mod scene;
mod screen;
mod usage;
mod worker;

use std::io::IsTerminal;
use std::mem::ManuallyDrop;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use anyhow::Result;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event};

use self::keys::{Action, Keyboard};
use self::scene::Scene;
use super::{print, signals};
use crate::session::cluster::{ClusterWatch, Nodes};
use crate::session::find::{LAUNCH_TIMEOUT, SessionSelector};
use crate::session::verbs::ControlOptions;
use crate::support::console;
use crate::support::failure::{ExitStatus, Failure, Outcome};

/// How often the main thread looks for a new scene or a signal while no key is pressed.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub fn top(selector: &SessionSelector, nodes: Option<Nodes>) -> Outcome {
    if !std::io::stdout().is_terminal() || !std::io::stdin().is_terminal() {
        let message = "top needs a terminal; in a script, use `perftap status` and `perftap record`";
        return Err(Failure::usage(message).into());
    }
    let connect = |nodes| ClusterWatch::connect(nodes, ControlOptions::for_reading(selector));
    let cluster = nodes.map(connect).transpose()?;
    let selected = match selector.named()? {
        Some(_) if cluster.is_none() => Some(selector.find(LAUNCH_TIMEOUT)?.segment),
        _ => None,
    };
    console::hide_progress();
    perftap_agent::outside::raise_limits();
    // On a signal, `top` must still close the windows that it has opened, and restore the terminal.
    let is_terminated = signals::catch(&[libc::SIGTERM, libc::SIGHUP, libc::SIGINT])?;
    let (action_sender, actions) = mpsc::channel();
    let (scene_sender, scenes) = mpsc::channel();
    console::hold_notices();
    let worker = std::thread::spawn(move || worker::serve(selected, cluster, &actions, &scene_sender));
    let outcome = ratatui::try_init().map_err(Into::into).and_then(|terminal| {
        // Dropping a terminal that has hung up would panic, and leave the windows open.
        let mut terminal = ManuallyDrop::new(terminal);
        let outcome = run_event_loop(&mut terminal, &action_sender, &scenes, is_terminated);
        let _ = terminal.show_cursor();
        outcome
    });
    let _ = ratatui::try_restore();
    console::release_notices();
    drop(action_sender);
    for notice in worker.join().unwrap_or_default() {
        console::tell(&notice);
    }
    outcome.map(|()| ExitStatus::SUCCESS)
}

fn run_event_loop(
    terminal: &mut DefaultTerminal,
    actions: &Sender<Action>,
    scenes: &Receiver<Scene>,
    is_terminated: impl Fn() -> bool,
) -> Result<()> {
    let mut keyboard = Keyboard::default();
    let mut scene = Scene::default();
    let mut needs_redraw = true;
    while !is_terminated() {
        if let Some(latest) = scenes.try_iter().last() {
            scene = latest;
            needs_redraw = true;
        }
        if needs_redraw {
            terminal.draw(|frame| screen::draw(frame, &scene, keyboard.label(), print::style().colour))?;
        }
        needs_redraw = event::poll(POLL_INTERVAL)?;
        if needs_redraw && let Event::Key(key) = event::read()? {
            match keyboard.press(key) {
                Some(Action::Quit) => break,
                Some(action) => actions.send(action)?,
                None => {}
            }
        }
    }
    Ok(())
}
