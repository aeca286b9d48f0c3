// A test double of a module that Slotwise knows nothing about.
#include "api.h"

static int (*IsKeysPositionRequest)(Context *);
static void (*KeyAtPos)(Context *, int index);

// echoCountedKeys is "LATE.COUNTED count key... value...", for a count below 10. Only this code can find its keys.
static int echoCountedKeys(Context *context, String **args, int argCount) {
	if (!IsKeysPositionRequest(context)) return echoArguments(context, args, argCount);
	int keyCount = argCount > 1 ? StringPtrLen(args[1], NULL)[0] - '0' : 0;
	for (int i = 0; i < keyCount && 2 + i < argCount; i++) KeyAtPos(context, 2 + i);
	return 0;
}

int RedisModule_OnLoad(Context *context, String **args, int argCount) {
	initializeModule(context, "late");
	IMPORT(context, IsKeysPositionRequest);
	IMPORT(context, KeyAtPos);
	return CreateCommand(context, "late.second", echoArguments, "write", 2, 2, 1) ||
		CreateCommand(context, "late.counted", echoCountedKeys, "write getkeys-api", 0, 0, 0) ||
		CreateCommand(context, "late.all", echoArguments, "readonly", 0, 0, 0);
}
