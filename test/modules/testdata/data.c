// A test double with the command names, flags and key specs of RedisJSON 2, RedisTimeSeries 1 and RedisBloom 2.
#include "api.h"

enum { readMode = 1, resp3Flag = 1 << 22 };

static Key *(*OpenKey)(Context *, String *name, int mode);
static void (*CloseKey)(Key *);
static char *(*StringDMA)(Key *, size_t *length, int mode);
static int (*GetContextFlags)(Context *);
static int (*ReplyWithStringBuffer)(Context *, const char *data, size_t length);
static int (*ReplyWithError)(Context *, const char *text);
static int (*ReplyWithNull)(Context *);
static int (*ReplyWithLongLong)(Context *, long long value);
static int (*ReplyWithMap)(Context *, long count);
static int (*WrongArity)(Context *);
static void *(*BlockClient)(Context *, Handler *onReply, Handler *onTimeout, void *freeData, long long milliseconds);

static int knowsTopology;

// getDocuments is JSON.MGET for string keys. Like the original, it returns nil for a key that this node lacks.
static int getDocuments(Context *context, String **args, int argCount) {
	if (argCount < 3 || !equalsText(args[argCount - 1], "$")) return WrongArity(context);
	ReplyWithArray(context, argCount - 2);
	for (int i = 1; i < argCount - 1; i++) {
		Key *key = OpenKey(context, args[i], readMode);
		if (key == NULL) {
			ReplyWithNull(context);
			continue;
		}
		size_t length;
		const char *value = StringDMA(key, &length, readMode);
		ReplyWithStringBuffer(context, value, length);
		CloseKey(key);
	}
	return 0;
}

// getSeriesInfo is TS.INFO, with the series' own name in every field that holds a key, and in a label.
static int getSeriesInfo(Context *context, String **args, int argCount) {
	const char *fields[] = {"sourceKey", "keySelfName", "labels"};
	ReplyWithMap(context, 4);
	for (int i = 0; i < 3; i++) {
		ReplyWithCString(context, fields[i]);
		ReplyWithString(context, args[1]);
	}
	ReplyWithCString(context, "rules");
	int isRESP3 = GetContextFlags(context) & resp3Flag;
	if (isRESP3) {
		ReplyWithMap(context, 1);
	} else {
		ReplyWithArray(context, 1);
		ReplyWithArray(context, 2);
	}
	ReplyWithString(context, args[1]);
	if (isRESP3) ReplyWithArray(context, 1);
	return ReplyWithCString(context, "AVG");
}

static int refreshTopology(Context *context, String **args, int argCount) {
	knowsTopology = 1;
	return ReplyWithCString(context, "OK");
}

// blockClient blocks the connection until it closes.
static int blockClient(Context *context) {
	BlockClient(context, NULL, NULL, NULL, 0);
	return 0;
}

// querySeries replies with the shards that the original would cover. With the filter "slow=1" it never replies, and with
// "interrupted=1" every other call fails.
static int querySeries(Context *context, String **args, int argCount) {
	static int callCount;
	if (equalsText(args[argCount - 1], "interrupted=1") && callCount++ % 2 == 0) {
		return ReplyWithError(context, "A multi-shard command failed because at least one shard did not reply");
	}
	if (equalsText(args[argCount - 1], "database=1")) {
		ReplyWithArray(context, 1);
		return ReplyWithCString(context, "{.15u2}v1db0001:queues");
	}
	if (equalsText(args[argCount - 1], "slow=1")) return blockClient(context);
	return ReplyWithCString(context, knowsTopology ? "all shards" : "one shard");
}

// readSeries is TS.READ for a series with one sample, at 7. With BLOCK, it blocks from 0, "+" and "$". It echoes other calls.
static int readSeries(Context *context, String **args, int argCount) {
	if (argCount == 3 && equalsText(args[2], "+")) {
		ReplyWithArray(context, 1);
		ReplyWithArray(context, 2);
		ReplyWithLongLong(context, 7);
		return ReplyWithCString(context, "1.5");
	}
	if (argCount > 3 && equalsText(args[3], "block") && (equalsText(args[2], "0") || equalsText(args[2], "+") || equalsText(args[2], "$"))) {
		return blockClient(context);
	}
	return echoArguments(context, args, argCount);
}

int RedisModule_OnLoad(Context *context, String **args, int argCount) {
	initializeModule(context, "timeseries");
	IMPORT(context, OpenKey);
	IMPORT(context, CloseKey);
	IMPORT(context, StringDMA);
	IMPORT(context, GetContextFlags);
	IMPORT(context, ReplyWithStringBuffer);
	IMPORT(context, ReplyWithError);
	IMPORT(context, ReplyWithNull);
	IMPORT(context, ReplyWithLongLong);
	IMPORT(context, ReplyWithMap);
	IMPORT(context, WrongArity);
	IMPORT(context, BlockClient);
	return CreateCommand(context, "json.mget", getDocuments, "readonly", 1, 1, 1) ||
		CreateCommand(context, "json.mset", echoArguments, "write", 1, -1, 3) ||
		CreateCommand(context, "json.debug", echoArguments, "readonly", 2, 2, 1) ||
		CreateCommand(context, "cms.merge", echoArguments, "write", 1, 1, 1) ||
		CreateCommand(context, "tdigest.merge", echoArguments, "write", 1, 1, 1) ||
		CreateCommand(context, "cf.compact", echoArguments, "readonly", 1, 1, 1) ||
		CreateCommand(context, "ts.createrule", echoArguments, "write", 1, 1, 1) ||
		CreateCommand(context, "ts.deleterule", echoArguments, "write", 1, 1, 1) ||
		CreateCommand(context, "ts.madd", echoArguments, "write", 1, -1, 3) ||
		CreateCommand(context, "ts.info", getSeriesInfo, "readonly", 1, 1, 1) ||
		CreateCommand(context, "ts.read", readSeries, "readonly", 1, 1, 1) ||
		CreateCommand(context, "ts.mget", querySeries, "readonly", 0, 0, -1) ||
		CreateCommand(context, "ts.mrange", querySeries, "readonly", 0, 0, -1) ||
		CreateCommand(context, "ts.queryindex", querySeries, "readonly", 0, 0, -1) ||
		CreateCommand(context, "timeseries.REFRESHCLUSTER", refreshTopology, "readonly deny-script", 0, 0, 0);
}
