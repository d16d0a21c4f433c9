//! The source and the instructions of a function, with their samples.

use std::process::Command;

use perftap_tests::*;
use serde_json::Value;

const PARTS: [(&str, f64, f64); 3] =
    [("Three parts", 3.0, 3.0), ("One part", 1.0, 1.0), ("The call", 0.0, 2.0)];

/// Builds `hot_lines.c` as `job` with these flags, and records it in `out`.
fn record_c(lab: &Lab, flags: &str) {
    lab.sh(&format!(
        "mkdir -p src && cp {} src && cc -O2 {flags} src/hot_lines.c -o job",
        staged("hot_lines.c")
    ));
    lab.sh("perftap record -o out -- ./job");
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap_or_else(|| panic!("{value} is no list"))
}

/// Returns the line of the first source file that has `text` in it.
#[track_caller]
fn line_with<'a>(annotation: &'a Value, text: &str) -> &'a Value {
    let lines = &annotation["sources"][0]["lines"];
    let found = list(lines).iter().find(|line| line["text"].as_str().is_some_and(|line| line.contains(text)));
    found.unwrap_or_else(|| panic!("no line has {text:?} in {}", annotation["sources"]))
}

fn sum<'a>(rows: impl IntoIterator<Item = &'a Value>, field: &str) -> u64 {
    rows.into_iter().map(|row| row[field].as_u64().unwrap()).sum()
}

/// Checks the self and the total of the three lines that `hot_lines.c` and `hot_lines.py` both have.
#[track_caller]
fn assert_has_parts(annotation: &Value) {
    let total = sum(PARTS.map(|(text, ..)| line_with(annotation, text)), "total") as f64;
    for (text, own_parts, total_parts) in PARTS {
        let line = line_with(annotation, text);
        for (field, parts) in [("self", own_parts), ("total", total_parts)] {
            assert!(
                (line[field].as_f64().unwrap() / total - parts / 6.0).abs() < 0.1,
                "{field} of {line}, of {total}"
            );
        }
    }
    assert_eq!(line_with(annotation, "The line without code")["total"], 0);
    let lines = list(&annotation["sources"][0]["lines"]);
    assert_says(lines.last().unwrap()["text"].as_str().unwrap(), &["The end of"]);
    let function = &annotation["function"];
    assert_eq!(sum(lines, "self") + sum([&function["without_line"]], "self"), function["self"]);
}

#[test]
fn each_line_of_c_has_its_share_with_what_is_inlined_there() {
    each_user(|lab| {
        record_c(lab, "-g");
        let annotation = lab.json("perftap annotate out -w 1 work --json");
        assert_has_parts(&annotation);
        assert_eq!(annotation["sources"][0]["state"], "older");
        let window = lab.window("report out --json");
        assert_eq!(annotation["function"]["self"], window.function("work", "self_with_inlined"));
        assert_eq!(annotation["function"]["total"], window.function("work", "total"));

        // The summary of the same line must agree with the listing, to the digit.
        let share =
            format!("{:.1}%", 100.0 * line_with(&annotation, "Three parts")["self_share"].as_f64().unwrap());
        let place = place_of("hot_lines.c", "Three parts");
        for (command, row) in
            [("annotate out work", "Three parts"), ("report out -f work", &place), ("report out", &place)]
        {
            let text = lab.sh(&format!("perftap {command}")).out;
            assert!(
                text.lines().any(|line| line.contains(row) && line.trim_start().starts_with(&share)),
                "{share}\n{text}"
            );
        }

        let inlined = lab.json("perftap annotate out scramble --json");
        assert_eq!(line_with(&inlined, "The inlined line")["self"], window.function("scramble", "self"));
        assert_says(
            &lab.sh("perftap annotate out scramble").out,
            &["inlined into work", "inlined into helper"],
        );
    });
}

#[test]
fn the_instructions_are_those_that_objdump_finds() {
    let lab = Lab::new();
    record_c(&lab, "-g");
    let annotation = lab.json("perftap annotate out work --json");
    let instructions = list(&annotation["instructions"]);
    let mut expected = Vec::new();
    for line in lab.sh("objdump --disassemble=work --no-show-raw-insn job").out.lines() {
        if let Some((address, text)) = line.trim_start().split_once(":\t") {
            expected.push((u64::from_str_radix(address, 16).unwrap(), text.contains("mul")));
        }
    }
    let listed =
        |row: &Value| (row["address"].as_u64().unwrap(), row["text"].as_str().unwrap().contains("mul"));
    assert_eq!(Vec::from_iter(instructions.iter().map(listed)), expected);

    for (text, ..) in PARTS {
        let line = line_with(&annotation, text);
        for field in ["self", "total"] {
            assert_eq!(
                sum(instructions.iter().filter(|row| row["line"] == line["line"]), field),
                line[field]
            );
        }
    }
    let call_of = |callee: &str| instructions.iter().find(|row| row["callee"] == callee).unwrap();
    assert!(call_of("helper")["total_share"].as_f64().unwrap() > 0.2);
    assert_eq!(call_of("clock")["line"], line_with(&annotation, "while (clock")["line"]);
}

#[test]
fn a_stripped_function_has_instructions_and_a_replaced_one_has_none() {
    let lab = Lab::new();
    record_c(&lab, "-g -Wl,--build-id");
    let before = lab.json("perftap annotate out work --json");
    lab.sh("mkdir kept && mv job kept && cc -O1 -g -Wl,--build-id src/hot_lines.c -o job");
    let replaced = lab.json("perftap annotate out work --json");
    assert!(replaced["instructions"].is_null());
    assert_says(replaced["why_no_instructions"].as_str().unwrap(), &["no longer the file that the job ran"]);
    assert_has_parts(&replaced);
    lab.sh("rm job");
    assert_says(&lab.sh("perftap annotate out work").out, &["There are no instructions", "is not here"]);
    assert_eq!(
        lab.json("PERFTAP_DEBUG_DIRS=kept perftap annotate out work --json")["instructions"],
        before["instructions"]
    );

    lab.sh("rm -r out && strip kept/job -o job && perftap record -o out -- ./job");
    let window = lab.window("report out --json");
    let unnamed = window["functions"][0]["name"].as_str().unwrap();
    let stripped = lab.json(&format!("perftap annotate out {unnamed} --json"));
    assert_eq!(list(&stripped["instructions"]).len(), list(&before["instructions"]).len());
    assert_says(&lab.sh(&format!("perftap annotate out {unnamed}")).out, &["no line information", "-g"]);
}

#[test]
fn a_module_without_a_build_id_has_instructions_until_it_is_written_again() {
    let lab = Lab::new();
    record_c(&lab, "-g -Wl,--build-id=none");
    assert!(!list(&lab.json("perftap annotate out work --json")["instructions"]).is_empty());
    lab.sh("cp job other && mv other job");
    assert_says(&lab.sh("perftap annotate out work").out, &["There are no instructions", "no build id"]);
}

#[test]
fn windows_are_added_up_and_another_build_is_left_out() {
    let lab = Lab::new();
    record_c(&lab, "-g");
    lab.sh("perftap record -o out -- ./job");
    let total = |options: &str| {
        sum([&lab.json(&format!("perftap annotate out work --json {options}"))["function"]], "total")
    };
    let of_first_build = total("-w 1") + total("-w 2");
    assert_eq!(total(""), of_first_build);
    assert!(total("-w 1 --to 100ms") < total("-w 1") / 2);

    record_c(&lab, "-g -O1");
    let annotation = lab.json("perftap annotate out work --json");
    assert_eq!(annotation["windows"], serde_json::json!([1, 2, 3]));
    assert_eq!(annotation["function"]["in_other_builds"]["total"], total("-w 3"));
    assert_eq!(sum(list(&annotation["sources"][0]["lines"]), "total"), of_first_build);
}

#[test]
fn source_that_has_changed_or_moved_is_said_to_have() {
    let lab = Lab::new();
    record_c(&lab, "-g");
    let annotate = |options: &str| lab.sh(&format!("cd / && perftap annotate $HOME/out work {options}")).out;
    let state = |options: &str| {
        serde_json::from_str::<Value>(&annotate(&format!("--json {options}"))).unwrap()["sources"][0]["state"]
            .take()
    };
    assert_eq!(state(""), "older");
    lab.sh("mkdir -p old/src && cp -p src/hot_lines.c old/src && sed -i 1d src/hot_lines.c && echo >> src/hot_lines.c");
    assert_eq!(state(""), "newer");
    assert_says(&annotate(""), &["has been modified since the build"]);
    lab.sh("echo > src/hot_lines.c && touch -d 2001-01-01 src/hot_lines.c");
    assert_eq!(state(""), "changed");

    lab.sh("rm src/hot_lines.c");
    assert_eq!(state(""), "missing");
    assert_says(&annotate(""), &["is not here", "--source-dir"]);
    assert_has_parts(&lab.json("perftap annotate out work --json --source-dir src --source-dir old"));
    assert_eq!(state("--source-dir $HOME/old/src"), "older");
    lab.fails("perftap annotate out work --source-dir absent", 2, &["--source-dir", "absent"]);
}

#[test]
fn a_hostile_source_file_does_no_harm() {
    let lab = Lab::new();
    record_c(&lab, "-g");
    lab.sh(r"sed -i 's/Three parts/\x1b[2J\x9b\r\xe2\x80\xae/' src/hot_lines.c");
    let text = lab.sh("perftap annotate out work").out;
    assert_says(&text, &[r"\u{1b}[2J", r"\u{202e}"]);
    assert!(text.chars().all(|character| character == '\n' || !character.is_control()), "{text:?}");
    for (make, why) in [
        ("mkfifo src/hot_lines.c", "not a regular file"),
        ("ln -s /dev/zero src/hot_lines.c", "not a regular file"),
        ("truncate -s 100G src/hot_lines.c", "larger than 32 MiB"),
    ] {
        lab.sh(&format!("rm src/hot_lines.c && {make}"));
        assert_says(&lab.sh("perftap annotate out work").out, &[why, "Instructions"]);
    }
}

#[test]
fn a_long_function_is_shortened_to_its_hot_lines() {
    let lab = Lab::new();
    let cold = r"s/^  \/\/ The line without code./&\n@/";
    lab.sh(&format!(
        "seq 200 | sed 's/.*/  sink = &;/' > cold && sed '{cold}' {} | sed -e '/^@/r cold' -e '/^@/d' > long.c",
        staged("hot_lines.c")
    ));
    lab.sh("cc -O2 -g long.c -o job && perftap record -o out -- ./job");
    let text = lab.sh("perftap annotate out work --top 3 --no-instructions").out;
    assert_says(&text, &["Three parts", "The call", "--all shows every line"]);
    assert!(!text.contains("sink = 100;") && !text.contains("Instructions"), "{text}");
    assert_says(&lab.sh("perftap annotate out work --all").out, &["sink = 100;", "Instructions"]);
}

#[test]
fn a_name_that_fits_several_functions_gets_a_list() {
    let lab = Lab::new();
    record_c(&lab, "-g -Dhelper=work_less -Dwork=work_more");
    let listed = lab.fails("perftap annotate out work_", 1, &["can mean", "work_less", "work_more"]);
    assert!(listed.out.is_empty());
    lab.sh("cp -r out perftap-$PERFTAP_SESSION");
    assert_eq!(lab.json("perftap annotate _less --json")["function"]["name"], "work_less");
    lab.fails("perftap annotate out work_less --module libc", 1, &["no sample is in a function of libc"]);
    lab.fails("perftap annotate out work_less --thread nobody", 1, &["there is no thread nobody"]);
    lab.fails("perftap annotate out", 2, &["name a function"]);
}

#[test]
fn rust_is_charged_to_the_users_line() {
    // The toolchain may be in a home directory that other users cannot read.
    let lab = Lab::own();
    let sysroot =
        String::from_utf8(Command::new("rustc").args(["--print", "sysroot"]).output().unwrap().stdout)
            .unwrap();
    lab.sh(&format!(
        "cp {} . && {}/bin/rustc -O -g hot_lines.rs -o job",
        staged("hot_lines.rs"),
        sysroot.trim()
    ));
    lab.sh("perftap record -F 4000 -o out -- ./job");
    let text = lab.sh("perftap report out -f hot_lines::checksum").out;
    let first_row = text.lines().skip_while(|line| !line.starts_with("Hottest lines")).nth(2).unwrap();
    assert_says(first_row, &[&place_of("hot_lines.rs", "The hot line"), "fold"]);
    assert_says(&text, &["Hottest lines of inlined code"]);

    let annotation = lab.json("perftap annotate out checksum --json");
    assert!(line_with(&annotation, "The hot line")["self_share"].as_f64().unwrap() > 0.8);
}

/// GCC records no checksum, so this gives the assembler the directive that clang would.
#[test]
fn a_checksum_decides_whatever_the_times_say() {
    let lab = Lab::new();
    lab.sh(&format!("cp {} job.c && cc -O2 -gdwarf-5 -S job.c", staged("hot_lines.c")));
    lab.sh(r#"sed -i -E "s/^\s\.file [0-9]+ .*job.c\"/& md5 0x$(md5sum < job.c | cut -c-32)/" job.s"#);
    lab.sh("cc job.s -o job && perftap record -o out -- ./job");
    let state = |options: &str| {
        lab.json(&format!("perftap annotate out work --json {options}"))["sources"][0]["state"].take()
    };
    lab.sh("mkdir old && cp job.c old && touch job.c");
    assert_eq!(state(""), "same");
    lab.sh("sed -i s/Three/three/ job.c && touch -d 2001-01-01 job.c");
    assert_eq!(state(""), "changed");
    assert_says(
        &lab.sh("perftap annotate out work").out,
        &["has changed since the build", "checksum is not"],
    );
    assert_eq!(state("--source-dir . --source-dir old"), "same");
}

#[test]
fn go_is_charged_to_the_calling_line_with_or_without_dwarf() {
    if !have_program("go") {
        return;
    }
    let lab = Lab::new();
    for flags in ["", "-s -w"] {
        lab.sh(&format!(
            "rm -rf out; cp {} . && go build -ldflags='{flags}' -o job inlined.go",
            staged("inlined.go")
        ));
        lab.sh("perftap record -o out -- ./job");
        for (function, text) in
            [("grind", "x = twice(x)"), ("twice", "step(x) + 1"), ("step", "The hot line")]
        {
            let annotation = lab.json(&format!("perftap annotate out main.{function} --json"));
            assert!(
                line_with(&annotation, text)["self_share"].as_f64().unwrap() > 0.5,
                "{function} with {flags:?}"
            );
            assert_eq!(sum(list(&annotation["instructions"]), "self"), annotation["function"]["self"]);
        }
    }
}

#[test]
fn an_openmp_loop_of_fortran_is_in_its_procedure() {
    if !have_program("gfortran") {
        return;
    }
    let lab = Lab::new();
    lab.sh(&format!("gfortran -O2 -g -fopenmp {} -o job", staged("relax.f90")));
    lab.sh("OMP_NUM_THREADS=1 perftap record -o out -- ./job");
    let annotation = lab.json("perftap annotate out relax --json");
    assert!(line_with(&annotation, "damped(grid(i))")["self_share"].as_f64().unwrap() > 0.6);
    assert_eq!(line_with(&annotation, "end subroutine")["self"], 0);
}

#[test]
fn each_line_of_python_has_its_share() {
    let Some(python) = conda_python("pythons/3.12") else { return };
    let lab = Lab::new();
    lab.sh(&format!(
        "cp {} job.py && perftap record -F 999 -o out -- {python} job.py",
        staged("hot_lines.py")
    ));
    let annotation = lab.json("perftap annotate out main --json");
    assert_has_parts(&annotation);
    assert!(annotation["instructions"].is_null() && annotation["sources"][0]["state"] == "older");
    lab.sh("echo '# A later remark.' >> job.py");
    assert_says(&lab.sh("perftap annotate out main").out, &["has been modified since the window began"]);
    lab.sh("sed -i 1d job.py && touch -d 2001-01-01 job.py");
    assert_says(&lab.sh("perftap annotate out main").out, &["has changed since the job loaded it"]);
}
