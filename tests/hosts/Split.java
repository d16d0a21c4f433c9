import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.lang.management.ManagementFactory;

/** Each line of input is a number of milliseconds of CPU time, which it splits 3:1 between two methods. */
public class Split {
    static volatile long sink;

    static long heavy(long x) {
        for (int i = 0; i < 30000; i++) x = x * 31 + (x >>> 7);
        return x;
    }

    static long light(long x) {
        for (int i = 0; i < 10000; i++) x = x * 31 + (x >>> 7);
        return x;
    }

    static void work(long ms) {
        var threads = ManagementFactory.getThreadMXBean();
        long end = threads.getCurrentThreadCpuTime() + ms * 1000000;
        while (threads.getCurrentThreadCpuTime() < end) sink = light(heavy(sink + 1));
    }

    public static void main(String[] arguments) throws Exception {
        var input = new BufferedReader(new InputStreamReader(System.in));
        work(50);
        System.out.println("ready");
        for (String line; (line = input.readLine()) != null; System.out.println("done")) work(Long.parseLong(line));
    }
}
