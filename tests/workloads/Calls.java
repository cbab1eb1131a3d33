/** Splits its time 60/40 between two chains of calls. With one argument it waits for a line first, and with two it never ends. */
public final class Calls {
    private static long sink;

    private Calls() {}

    static void spin(int rounds) {
        long x = sink;
        for (int i = 0; i < rounds; i++) {
            x = (x * 6364136223846793005L + 1) >>> 1;
        }
        sink = x;
    }

    static void heavyInner(int size) { spin(3 * size); }

    static void heavyMiddle(int size) { heavyInner(size); }

    static void heavyOuter(int size) { heavyMiddle(size); }

    static void lightInner(int size) { spin(2 * size); }

    static void lightMiddle(int size) { lightInner(size); }

    static void lightOuter(int size) { lightMiddle(size); }

    static void run(int rounds, int size) {
        for (int round = 0; round < rounds; round++) {
            heavyOuter(size);
            lightOuter(size);
        }
    }

    public static void main(String[] arguments) throws java.io.IOException {
        run(50_000, 100);
        if (arguments.length > 0) {
            System.out.println("ready 1");
            System.in.read();
        }
        do {
            run(400, 1_000_000);
        } while (arguments.length > 1);
    }
}
