// Three methods that take 60, 30 and 10% of the time. Halfway, a second kind of step comes into use, so
// that they are compiled again. Rounds vary in length, so that ticks cannot keep in step with
// them. It prints a line when it starts.
//
// usage: java -XX:-Inline Split SECONDS
import java.util.Random;
import java.util.function.LongUnaryOperator;

class Split {
    static long sink;
    static long unitMicroseconds;

    static void burn(LongUnaryOperator step, long microseconds) {
        for (long end = System.nanoTime() + 1000 * microseconds; System.nanoTime() < end; ) {
            for (int number = 0; number < 100; number++) sink = step.applyAsLong(sink);
        }
    }

    static void sixty(LongUnaryOperator step) {
        burn(step, 6 * unitMicroseconds);
    }

    static void thirty(LongUnaryOperator step) {
        burn(step, 3 * unitMicroseconds);
    }

    static void ten(LongUnaryOperator step) {
        burn(step, unitMicroseconds);
    }

    static void serve(LongUnaryOperator step) {
        sixty(step);
        thirty(step);
        ten(step);
    }

    public static void main(String[] arguments) {
        System.out.println();
        Random random = new Random(1);
        for (LongUnaryOperator step : new LongUnaryOperator[] {it -> it * 31 + 1, it -> it * 17 + 3}) {
            long end = System.nanoTime() + Long.parseLong(arguments[0]) * 500_000_000L;
            while (System.nanoTime() < end) {
                unitMicroseconds = 5 + random.nextInt(20);
                serve(step);
            }
        }
    }
}
