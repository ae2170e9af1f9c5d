// Personalises a digit recogniser for a user whose tablet records mirror images.
//
//     dotnet run -- SHIPPED.onnx DRAWINGS.csv THEIRS.onnx

using System.Runtime.InteropServices;

const int Side = 8;
const int Corrections = 200;
const string Options = """
    {"loss": {"type": "CrossEntropy", "output": "logits"}, "optimizer": {"type": "AdamW", "lr": 0.005}}
    """;

int[][] rows = File.ReadLines(args[1]).Skip(1).Select(line => line.Split(',').Select(int.Parse).ToArray()).ToArray();

Whaam.Check(Whaam.whaam_model_load(args[0], out nint model));
Whaam.Check(Whaam.whaam_trainer_new(model, Options, out nint trainer));
Whaam.whaam_model_free(model);

ShowScores("as shipped");
WithBatch(rows[..Corrections], batch =>
{
    for (int step = 0; step < 60; step++)
    {
        Whaam.Check(Whaam.whaam_trainer_step(trainer, batch, 2, out _));
    }
});
ShowScores("personalised");

Whaam.Check(Whaam.whaam_trainer_export(trainer, args[2]));
Whaam.whaam_trainer_free(trainer);

void ShowScores(string when) => WithBatch(rows[Corrections..], batch =>
{
    Whaam.Check(Whaam.whaam_trainer_evaluate(trainer, batch, 2, out nint json));
    Console.WriteLine($"{when}: {Marshal.PtrToStringUTF8(Marshal.ReadIntPtr(json))}");
    Whaam.whaam_bytes_free(json);
});

static unsafe void WithBatch(int[][] rows, Action<Whaam.Tensor[]> use)
{
    var lines = rows.SelectMany(row => row[..^1].Chunk(Side));
    float[] mirrored = lines.SelectMany(line => Enumerable.Reverse(line)).Select(ink => (float)ink).ToArray();
    long[] digits = rows.Select(row => (long)row[^1]).ToArray();
    nuint* shape = stackalloc nuint[] { (nuint)rows.Length, Side * Side };
    // The arrays are pinned, so that whaam can read them where they are.
    fixed (void* pixels = mirrored, labels = digits)
    {
        use([
            new("pixels", "float32", (nint)shape, 2, (nint)pixels, (nuint)Buffer.ByteLength(mirrored)),
            new("labels", "int64", (nint)shape, 1, (nint)labels, (nuint)Buffer.ByteLength(digits)),
        ]);
    }
}

/// <summary>The part of whaam.h that this program uses.</summary>
static class Whaam
{
    const UnmanagedType Text = UnmanagedType.LPUTF8Str;

    public record struct Tensor(
        [field: MarshalAs(Text)] string Name,
        [field: MarshalAs(Text)] string Dtype,
        nint Shape,
        nuint Rank,
        nint Data,
        nuint ByteCount);

    public static void Check(int status)
    {
        if (status != 0) throw new InvalidOperationException(Marshal.PtrToStringUTF8(whaam_last_error()));
    }

    [DllImport("whaam")] static extern nint whaam_last_error();
    [DllImport("whaam")] public static extern void whaam_bytes_free(nint bytes);
    [DllImport("whaam")] public static extern int whaam_model_load([MarshalAs(Text)] string path, out nint model);
    [DllImport("whaam")] public static extern void whaam_model_free(nint model);
    [DllImport("whaam")] public static extern int whaam_trainer_new(nint model, [MarshalAs(Text)] string options, out nint trainer);
    [DllImport("whaam")] public static extern int whaam_trainer_step(nint trainer, [In] Tensor[] batch, nuint count, out double loss);
    [DllImport("whaam")] public static extern int whaam_trainer_evaluate(nint trainer, [In] Tensor[] batch, nuint count, out nint json);
    [DllImport("whaam")] public static extern int whaam_trainer_export(nint trainer, [MarshalAs(Text)] string path);
    [DllImport("whaam")] public static extern void whaam_trainer_free(nint trainer);
}
