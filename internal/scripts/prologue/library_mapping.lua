-- Creates the callbacks of a function and of its wrapper function, for library.lua. Every call resets all shared state when it
-- starts, so no state survives from the previous call, even after an error.
local same_names, patterns_of

local function reset()
  if not same_names then
    same_names = setmetatable({}, {__index = function(_, key) return key end})
    patterns_of = setmetatable({}, {__mode = 'v'})
  end
  names, prefix, rules, patterns, home, context = same_names
end

local function plain(callback)
  return function(keys, arguments)
    reset()
    home = keys[1]
    publish()
    return callback(keys, arguments)
  end
end

local function twin(callback)
  return function(keys, arguments)
    reset()
    local naming = table.remove(arguments)
    if naming == namespace_argument then
      -- A call without keys may have its extra key as the first argument, where ACLs do not check it.
      keys[1] = keys[1] or table.remove(arguments, 1)
      enter_namespace(keys)
    else
      rules, patterns = naming, patterns_of[naming]
      if not patterns then
        patterns = {}
        for pattern in string.gmatch(rules, '([^\t]*)\t[^\n]*\n') do patterns[#patterns + 1] = pattern end
        patterns_of[rules] = patterns
      end
      enter_rules(keys)
    end
    publish()
    return callback(keys, arguments)
  end
end
