//! The figures of whole devices, which need no `--gpu`.

use perftap_tests::*;
use serde_json::Value;

fn assert_figures(window: &Window) -> &Value {
    let ([figures], duration_ns) = (window.list("gpu_figures"), window["duration_ns"].as_u64().unwrap())
    else {
        panic!("{}: {}", window["gpu_figures"], window.warnings())
    };
    assert_eq!(figures["pci_address"], "0000:3b:00.0");
    assert_eq!(figures["memory_bytes"], 3_u64 << 30);
    assert_near(figures["busy_ns"].as_u64().unwrap(), duration_ns * 2 / 5, 0.1);
    assert_near(figures["millijoules"].as_u64().unwrap(), duration_ns / 4000, 0.1);
    figures
}

/// Takes a window of at least `length_ns` that has the monitor's first report, however late that comes.
fn window_with_figures(lab: &Lab, length_ns: u64) -> Window {
    lab.start("");
    wait_until("the window has figures", || {
        let window = lab.window("report --json");
        window["gpu_figures"][0].is_object() && window["duration_ns"].as_u64() >= Some(length_ns)
    });
    lab.stop()
}

#[test]
fn a_launched_and_an_attached_job_have_them_and_never_load_nvml() {
    each_runtime([Runtime::CUDA], |lab, _| {
        let job = lab.run_with(&nvml(), &format!("-- {}", host("worker")));
        let window = window_with_figures(lab, 1_500_000_000);
        let throttled_ns = assert_figures(&window)["throttled_ns"].as_u64().unwrap();
        assert_near(throttled_ns, window["duration_ns"].as_u64().unwrap() / 10, 0.1);
        assert!(window["gpu"].is_null());
        assert!(!std::fs::read_to_string(format!("/proc/{}/maps", job.pid)).unwrap().contains("nvidia-ml"));
        assert_says(
            &lab.sh("perftap report").out,
            &["GPU 0, all jobs: busy", "3.00 GiB held", " W, throttled"],
        );

        let lab = Lab::new();
        let plain = lab.launch(&format!("exec {}", host("worker")));
        lab.sh(&format!("{} perftap attach {}", nvml(), plain.pid));
        assert_figures(&window_with_figures(&lab, 1_500_000_000));
    });
}

#[test]
fn triggers_and_metrics_can_use_them() {
    each_runtime([Runtime::CUDA], |lab, _| {
        let _job = lab.run_with(&nvml(), &format!("-- {}", host("worker")));
        let options = "--when 'gpus-busy > 0.3' --metric 'joules = gpu-millijoules / 1000' --for 1s";
        let window = lab.window(&format!("record {options} --json"));
        let millijoules = window.count("gpu-millijoules");
        assert_near((window["metrics"]["joules"].as_f64().unwrap() * 1000.0) as u64, millijoules, 0.001);
    });
}

#[test]
fn what_nvml_does_not_give_is_said_and_is_not_zero() {
    each_runtime([Runtime::CUDA], |lab, _| {
        let launch = |fault: &str| {
            let lab = Lab::new();
            lab.sh(&format!("touch {fault}"));
            let job = lab.run_with(&nvml(), &format!("-- {}", host("worker")));
            (lab, job)
        };
        let (on_partition, _job) = launch("mig");
        let partitioned = window_with_figures(&on_partition, 0);
        let figures = &partitioned.list("gpu_figures")[0];
        assert!(figures["busy_ns"].is_null() && figures["memory_bytes"].is_u64(), "{figures}");
        let (on_hung_driver, _job) = launch("hang");
        let hung = on_hung_driver.window("record --for 500ms --json");
        hung.assert_complete();
        assert_eq!(hung["counters"]["gpu-millijoules"]["status"], "not-counted");
        assert_says(&hung.warnings(), &["gpu-millijoules"]);
        // A node can have NVML without a GPU, so only `doctor` speaks of that.
        let (without_gpu, _job) = launch("mismatch");
        without_gpu.start("");
        wait_until("the monitor has found no GPU", || {
            without_gpu.window("report --json")["counters"].get("gpu-millijoules").is_none()
        });
        assert!(without_gpu.stop()["counters"].get("gpu-millijoules").is_none());
        let doctor = lab.try_to(&format!("touch mismatch; {} perftap doctor --json", nvml()));
        assert_says(&doctor.out, &["nvidia-smi"]);
    });
}

#[test]
fn amds_are_read_from_sysfs() {
    let lab = Lab::new();
    let script = "mount -t tmpfs none /sys/bus && mkdir -p /sys/bus/pci/drivers/amdgpu/0000:3b:00.0/hwmon/hwmon4
        (cd /sys/bus/pci/drivers/amdgpu/0000*; echo 40 > gpu_busy_percent; echo 3221225472 > mem_info_vram_used
         echo 250000000 > hwmon/hwmon4/power1_input; echo Instinct > product_name; touch ../bind)
        perftap record --json -- sh -c 'sleep 1.5; until perftap report --json | grep -q Instinct; do sleep 0.1; done'";
    std::fs::write(lab.path("script"), script).unwrap();
    let window = Window::all(&lab.json("unshare -Urm sh script")).remove(0);
    let figures = assert_figures(&window);
    assert!(figures["name"] == "Instinct" && figures["throttled_ns"].is_null(), "{figures}");
}
