//! `report`: windows side by side, one in depth, breakdowns and filters.

use std::fs;

use perftap_tests::*;

#[track_caller]
fn assert_fits_a_terminal(text: &str) {
    for line in text.lines() {
        assert!(line.chars().count() <= 80 && !line.chars().any(char::is_control), "{line:?} in:\n{text}");
    }
}

/// Returns the figures of the first line that has `name` as a word.
#[track_caller]
fn figures(text: &str, name: &str) -> Vec<f64> {
    let line = text.lines().find(|line| line.split_whitespace().any(|word| word == name));
    let words = line.unwrap_or_else(|| panic!("no {name} in:\n{text}")).split_whitespace();
    words.filter_map(|word| word.trim_end_matches('%').replace(',', "").parse().ok()).collect()
}

#[test]
fn all_windows_stand_side_by_side() {
    let lab = Lab::new();
    let mut job = lab.worker("");
    for (options, work) in [("-l even", "split 500"), ("-l tilted", "tilt 500"), ("-F 0", "touch 5000")] {
        lab.start(options);
        job.have_done(work);
        lab.stop();
    }
    let text = lab.sh("perftap report").out;
    assert_says(&text, &["3 windows", "label even tilted"]);
    assert_near(figures(&text, "page-faults")[2] as u64, 5000, 0.01);
    let heavy = figures(&text, "heavy");
    assert!(
        heavy.len() == 2 && heavy[0] > 60.0 && heavy[1] < 40.0,
        "what has no samples has no share:\n{text}"
    );

    lab.sh("for i in $(seq 20); do perftap record --for 1ms -l \"a label that is far too long for a column\"; done");
    assert_fits_a_terminal(&lab.sh("perftap report").out);
}

#[test]
fn a_function_has_its_callers_callees_and_lines() {
    let lab = Lab::new();
    lab.sh(&format!("printf 'split 600\\ntilt 600\\n' | perftap record -- {}", host("worker")));
    let window = lab.window("report --json");
    let share = |name| 100.0 * window.function(name, "total") as f64 / window.samples() as f64;

    let text = lab.sh("perftap report -f heavy").out;
    // The heading names both functions too, since one takes over from the other.
    let (_, callers) = text.split_once("Callers and callees").unwrap();
    let (from_split, from_tilt) = (figures(callers, "split")[0], figures(callers, "tilt")[0]);
    assert!((from_split + from_tilt - share("heavy")).abs() < 0.2 && from_split > 2.0 * from_tilt, "{text}");
    assert_says(&text, &[&place_of("worker.c", "state * 6364136223846793005UL")]);
    assert_says(&lab.sh("perftap report -f tilt").out, &["in light", "in heavy"]);
    lab.fails("perftap report -f absent", 1, &["no sample is in a function", "absent"]);
}

#[test]
fn breakdowns_and_filters_add_up_to_the_whole() {
    let lab = Lab::new();
    let rank =
        |rank| lab.run_with(&format!("OMPI_COMM_WORLD_RANK={rank}"), &format!("-- {}", host("worker")));
    let mut jobs = [rank(0), rank(1)];
    jobs[1].have_done("name second");
    lab.start("");
    jobs[0].have_done("split 200");
    jobs[1].have_done("tilt 400");
    let whole = lab.stop();

    let chosen = |filter: &str| lab.window(&format!("report --json {filter}"));
    let second = chosen("--rank 1");
    assert_eq!(chosen("--rank 0").samples() + second.samples(), whole.samples());
    assert_eq!(
        (second.function("split", "total"), second.function("tilt", "total")),
        (0, whole.function("tilt", "total"))
    );
    for filter in ["--thread second".into(), format!("--pid {}", jobs[1].pid)] {
        assert_eq!(chosen(&filter)["functions"], second["functions"]);
    }
    assert_eq!(chosen("--cpu 0").samples() + chosen("--cpu 1-4095").samples(), whole.samples());
    lab.fails("perftap report --thread absent", 1, &["thread absent"]);

    let text = lab.sh("perftap report --by rank,process,thread,cpu,line").out;
    assert_says(&text, &["By rank", "By process", "By thread", "By CPU", "Hottest lines"]);
    let share = 100.0 * second.samples() as f64 / whole.samples() as f64;
    assert!(
        figures(&text, "second").iter().any(|figure| (figure - share).abs() < 0.1),
        "{share} in:\n{text}"
    );
    assert_fits_a_terminal(&text);
}

#[test]
fn names_stay_plain_text_in_the_terminal() {
    let lab = Lab::new();
    let name = format!("=<b>\"x\";\n\x1b[2J\u{202e}{}", "long".repeat(40));
    fs::write(lab.path("name"), &name).unwrap();
    lab.sh(&format!(
        "objcopy --strip-debug --redefine-sym \"heavy=$(cat name)\" {} odd",
        linked_host("regions.c")
    ));
    let mut job = lab.run("-- ./odd");
    for _ in 0..2 {
        lab.start("--label \"$(printf '=<b>\"x\";')\"");
        job.have_all_done(&["begin \x1b]0;title\x07<i>", "split 200", "end"]);
        assert!(lab.stop().function(&name, "self") > 0);
    }
    for line in ["report", "report -w 1", "report -f long", "report --by region,thread", "diff 1 2", "stop"] {
        let text = lab.sh(&format!("perftap {line}")).out;
        assert_says(&text, &["=<b>\"x\";"]);
        assert_fits_a_terminal(&text);
        assert!(!text.contains('\u{202e}'));
    }
}

#[test]
fn a_copy_without_the_binaries_reads_the_same_in_every_view() {
    let lab = Lab::new();
    lab.sh(&format!("cp {} program", host("worker")));
    lab.sh("for work in split tilt; do echo $work 200 | perftap record -o here -- ./program; done");
    let views = |directory: &str| {
        ["report D", "report D -w 1", "report D -f heavy", "diff D 1 2", "export D --format folded"]
            .map(|line| lab.sh(&format!("perftap {}", line.replace('D', directory))).out)
    };
    let before = views("here");
    lab.sh("cp -r here there && rm -r here program && chmod -R a-w there");
    assert_eq!(views("there"), before);
    lab.sh("chmod -R u+w there");
}

#[test]
fn every_view_says_what_is_empty_torn_or_newer_and_shows_the_rest() {
    let lab = Lab::new();
    let mut job = lab.worker("");
    for _ in 0..3 {
        lab.start("");
        job.have_done("split 300");
        lab.stop();
    }
    let files = lab.files("rec");
    let (torn, mut newer) = (fs::read(&files[1]).unwrap(), fs::read(&files[2]).unwrap());
    fs::write(&files[1], &torn[..torn.len() - 5]).unwrap();
    newer[8] = 99;
    fs::write(&files[2], newer).unwrap();
    job.kill();

    let output = lab.output().display().to_string();
    for view in ["report D", "report D --html -", "export D --format folded"] {
        let ran =
            lab.fails(&format!("perftap {}", view.replace('D', &output)), 1, &["version 99", "upgrade"]);
        assert_says(&ran.out, &["heavy"]);
        lab.fails(
            &format!("mkdir -p empty; perftap {}", view.replace('D', "empty")),
            1,
            &["empty", "no window"],
        );
    }
    assert_says(&lab.try_to("perftap report -w 2").out, &["(incomplete)", "heavy"]);
    assert_says(&lab.try_to("perftap diff 1 2").out, &["B is incomplete"]);
}

/// Returns the rows of the table with this title, without its heading and its notes.
#[track_caller]
fn rows_of<'a>(text: &'a str, title: &str) -> Vec<&'a str> {
    let lines =
        text.lines().skip_while(|line| !line.starts_with(title)).skip(2).take_while(|line| !line.is_empty());
    let rows = Vec::from_iter(lines.filter(|line| !line.ends_with('.')));
    assert!(text.contains(title), "no {title} in:\n{text}");
    rows
}

#[test]
fn tables_can_be_sorted_by_total() {
    let lab = Lab::new();
    lab.sh(&format!("perftap record -- {}", host("hot_lines")));
    let by_self = lab.sh("perftap report").out;
    assert_says(rows_of(&by_self, "Hottest functions")[0], &["work"]);
    let by_total = lab.sh("perftap report --sort total --top 8").out;
    let rows = rows_of(&by_total, "Hottest functions");
    assert_says(&rows.join("\n"), &["main", "scramble (inlined)"]);
    let modules = lab.sh("perftap report --sort total --by module").out;
    for rows in [rows, rows_of(&by_total, "Hottest lines"), rows_of(&modules, "By module")] {
        let total = |row: &&str| {
            row.split_whitespace().nth(1).unwrap().trim_matches(['<', '%']).parse::<f64>().unwrap()
        };
        let totals = Vec::from_iter(rows.iter().map(total));
        assert!(totals[0] > 90.0 && totals.is_sorted_by(|one, next| one >= next), "{rows:#?}");
    }
    assert_fits_a_terminal(&(by_total + &modules + &lab.sh("perftap report -f work").out));
    assert_says(&lab.sh("perftap report --sort total --json").err, &["--sort does not order the JSON"]);
}

#[test]
fn every_table_obeys_top_and_the_filters() {
    let lab = Lab::own();
    let tests = repository().join("tests");
    lab.sh(&format!("cp -r '{0}/recordings/format-1' phases && cp -r '{0}/golden/mixed' .", tests.display()));
    let report = |options: &str| lab.sh(&format!("perftap report -w 1 {options}")).out;
    for top in [1, 2] {
        let (phases, mixed) = (report(&format!("phases --top {top}")), report(&format!("mixed --top {top}")));
        for title in ["Hottest functions", "Hottest lines", "Regions", "Busiest", "Off the CPU"] {
            assert_eq!(rows_of(&phases, title).len(), top, "{title} in:\n{phases}");
        }
        assert_eq!(rows_of(&mixed, "Hottest script functions").len(), top, "{mixed}");
    }

    let all = report("phases");
    let threads = rows_of(&all, "Off the CPU");
    let tid = threads.last().unwrap().split_whitespace().next().unwrap();
    let only = report(&format!("phases --thread {tid}"));
    assert!(matches!(rows_of(&only, "Off the CPU")[..], [row] if row.contains(tid)), "{only}");
    let by_rank = [0, 1].map(|rank| rows_of(&report(&format!("phases --rank {rank}")), "Off the CPU").len());
    assert!(by_rank[0] > 0 && by_rank[0] + by_rank[1] == threads.len(), "{by_rank:?} of {threads:#?}");
    let regions = rows_of(&report("phases --region storing"), "Regions").join("\n");
    assert!(
        regions.contains("storing") && !regions.contains("solving") && all.contains("solving"),
        "{regions}"
    );
}
