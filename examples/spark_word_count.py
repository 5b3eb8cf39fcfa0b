"""A plain PySpark program: counts the words of topic `lines`, and publishes each new count to topic `words`.

ppmq serve &                                   # without a config, topics are made on first use
ppmq pub lines "to be or not to be"
SPARK_LOCAL_IP=127.0.0.1 python examples/spark_word_count.py checkpoint
ppmq sub words --as reader

Run it again after more lines: it goes on from its checkpoint, and counts no line twice.
"""

import sys

from pyspark.sql import SparkSession
from pyspark.sql import functions as F

import ppmq.spark


def count_words(spark: SparkSession, checkpoint: str) -> None:
    ppmq.spark.register(spark)
    # Without the option `socket`, the daemon is found as `ppmq pub` finds it.
    lines = (
        spark.readStream.format("ppmq")
        .option("topic", "lines")
        .option("cursor", "word-count")
        .option("checkpointLocation", checkpoint)
        .load()
    )
    words = lines.select(F.explode(F.regexp_extract_all(F.lower("value"), F.lit(r"(\p{L}+)"))).alias("word"))
    counts = words.groupBy("word").count()
    (
        counts.select(F.col("word").alias("key"), F.to_json(F.struct("*")).alias("value"))
        .writeStream.foreachBatch(ppmq.spark.publisher("words", checkpoint))
        .option("checkpointLocation", checkpoint)
        .outputMode("update")
        .trigger(availableNow=True)  # or processingTime="1 second", to keep running
        .start()
        .awaitTermination()
    )


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(f"usage: {sys.argv[0]} CHECKPOINT-FOLDER")
    count_words(SparkSession.builder.config("spark.sql.shuffle.partitions", 2).getOrCreate(), sys.argv[1])
